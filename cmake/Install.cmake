# The C library as a package of its own: find_package(bitroof) gives the target bitroof::bitroof.
include(CMakePackageConfigHelpers)

file(STRINGS include/bitroof.h abi_line REGEX "^#define BITROOF_ABI_VERSION ")
string(REGEX MATCH "[0-9]+$" abi_version "${abi_line}")
set_target_properties(bitroof PROPERTIES SOVERSION ${abi_version})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitroof)
install(TARGETS bitroof EXPORT bitroof INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/bitroof.h TYPE INCLUDE)
# It has no dependencies to find, so the exported target is the whole configuration.
install(EXPORT bitroof NAMESPACE bitroof:: FILE bitroofConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(bitroofConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/bitroofConfigVersion.cmake DESTINATION ${package_folder})
