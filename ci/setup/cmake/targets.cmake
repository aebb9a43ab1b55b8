# How sources become targets.

# The sources under FOLDERS, without tests, benchmarks, fuzzers and paths that match EXCEPT.
function(twinstep_sources result)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCEPT" "FOLDERS")
  list(TRANSFORM arg_FOLDERS APPEND "/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${arg_FOLDERS})
  list(FILTER sources EXCLUDE REGEX "_(test|bench|fuzz)\\.cpp$")
  if(arg_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "${arg_EXCEPT}")
  endif()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Most of a file's compile time goes into the templates of ATen and nlohmann/json. So the target's
# sources are compiled together, one unit for each folder that the regular expression `folder`
# finds at the start of their paths. Names in anonymous namespaces must differ within a unit.
function(twinstep_compile_together target folder)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ${TWINSTEP_UNITY} UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    string(REGEX MATCH "^(${folder})" unit ${path})
    string(MAKE_C_IDENTIFIER ${unit} unit)
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${unit})
  endforeach()
endfunction()

# -Og compiles a third faster than -O2. GCC takes the precompiled header only with the machine
# flags that it was made with, and -O2 implies these two. At -Og it also warns wrongly of
# uninitialized values in std::optional.
set(twinstep_light_optimization -Og)
include(CheckCXXCompilerFlag)
foreach(flag -mvzeroupper -munroll-only-small-loops -Wno-maybe-uninitialized)
  string(MAKE_C_IDENTIFIER "TWINSTEP_HAS${flag}" known)
  check_cxx_compiler_flag(${flag} ${known})
  if(${known} AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND twinstep_light_optimization ${flag})
  endif()
endforeach()

# A target of its own, since whatever reuses a precompiled header waits for all of its target.
file(CONFIGURE OUTPUT pch.cpp CONTENT "")
add_library(twinstep_pch OBJECT ${PROJECT_BINARY_DIR}/pch.cpp)
target_link_libraries(twinstep_pch PRIVATE twinstep_base)
# In angle brackets it has no absolute path, so that ccache serves other checkouts too.
target_precompile_headers(twinstep_pch PRIVATE <ci/setup/cmake/pch.h>)

function(twinstep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXCEPT" "FOLDERS;USES")
  twinstep_sources(sources FOLDERS ${arg_FOLDERS} EXCEPT "${arg_EXCEPT}")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC twinstep_base ${arg_USES})
  twinstep_compile_together(${name} "harness/[a-z]+|optimized/(backend|collectives|zero)|[a-z]+")
  target_precompile_headers(${name} REUSE_FROM twinstep_pch)
endfunction()

# Makes the text of a.txt the constant `name`, in the generated header a_txt.h.
function(twinstep_embed file name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} text)
  cmake_path(GET file FILENAME header)
  string(MAKE_C_IDENTIFIER ${header} header)
  file(CONFIGURE OUTPUT generated/${header}.h
    CONTENT "#pragma once\ninline constexpr const char* ${name} = R\"(${text})\";\n")
endfunction()
