# Fails unless LIBRARY exports the functions that HEADER declares, and nothing else.
file(READ ${HEADER} header)
string(REGEX MATCHALL "\nBITROOF_API [^(]*" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${symbols}")
list(TRANSFORM exported STRIP)

list(SORT declared)
list(SORT exported)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The header declares ${declared}, but the library exports ${exported}")
endif()
