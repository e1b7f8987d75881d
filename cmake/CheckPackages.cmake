# pip cannot install system packages, so before anything else this names all that are missing.

execute_process(COMMAND ${CMAKE_COMMAND} -E env PYTHON=${Python_EXECUTABLE}
  bash ${CMAKE_CURRENT_SOURCE_DIR}/scripts/setup.sh --check build bindings ERROR_VARIABLE missing RESULT_VARIABLE failed)
string(REGEX REPLACE "^error: " "" missing "${missing}")
if(failed AND DEFINED ENV{CMAKE_PREFIX_PATH})  # where they may yet be found
  message(WARNING "${missing}")
elseif(failed)
  message(FATAL_ERROR "${missing}If they are installed in a place of their own, set CMAKE_PREFIX_PATH to it.")
endif()
