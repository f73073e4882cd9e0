# Runs the compiler command that follows "--", and fails if a kernel came out much slower than it was
# written to be. The general kernels may spill.
set(command "")
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()
execute_process(COMMAND ${command} -Xptxas=--warn-on-spills
  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)

string(REGEX REPLACE "[^\n]*Registers are spilled[^\n]*general[^\n]*\n" "" output "${output}")
if(output)
  message(NOTICE "${output}")
endif()
if(failed)
  message(FATAL_ERROR "The compiler failed.")
elseif(output MATCHES "Registers are spilled")
  message(FATAL_ERROR "A tuned kernel spills registers.")
elseif(output MATCHES "instructions are serialized")
  message(FATAL_ERROR "A kernel's wgmma instructions are serialized.")
endif()
