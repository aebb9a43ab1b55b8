cmake_minimum_required(VERSION 3.24)
file(STRINGS VERSION version)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS VERSION)
project(twinstep VERSION ${version} LANGUAGES CXX)

option(TWINSTEP_PROGRAM "Build the program beside the library" ${PROJECT_IS_TOP_LEVEL})
option(TWINSTEP_TESTS "Build the tests" ${TWINSTEP_PROGRAM})
option(TWINSTEP_BENCHMARKS "Build the kernel benchmarks" ${TWINSTEP_TESTS})
option(TWINSTEP_CUDA "Build the CUDA back end; needs a CUDA build of LibTorch" OFF)
option(TWINSTEP_UNITY "Compile the sources of a folder together" ON)
option(TWINSTEP_WARNINGS_AS_ERRORS "Stop the build at a warning" OFF)
set(TWINSTEP_SANITIZERS "" CACHE STRING "For -fsanitize=; see CMakePresets.json")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

if(TWINSTEP_CUDA)
  enable_language(CUDA)
endif()
include(ci/setup/cmake/torch.cmake)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
# Not from PATH: an active conda environment would lend its oneDNN, and its LibTorch with it.
find_package(dnnl 3.4 QUIET NO_SYSTEM_ENVIRONMENT_PATH)

# pip's PyTorch has fmt's headers among its own, and they need not match the system's library.
set(fmt_target fmt::fmt)
if(EXISTS "${twinstep_torch_root}/__init__.py")
  set(fmt_target fmt::fmt-header-only)
endif()

# What every target compiles with. Without OpenMP, at::parallel_for is silently serial.
add_library(twinstep_base INTERFACE)
target_include_directories(twinstep_base INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(twinstep_base INTERFACE
  ${fmt_target} torch OpenMP::OpenMP_CXX Threads::Threads nlohmann_json::nlohmann_json)
if(NOT OpenMP_CXX_LIB_NAMES) # CMake finds none where the compiler's own path has a space
  target_link_options(twinstep_base INTERFACE ${OpenMP_CXX_FLAGS})
endif()
# pip's PyTorch 2.11 exports a std::filesystem::remove_all of its own, which crashes on a folder
# that is not empty. With the C++ runtime first in the link, the runtime's is taken.
if(EXISTS "${twinstep_torch_root}/__init__.py")
  target_link_options(twinstep_base INTERFACE "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
endif()
# Position-independent, since the static libraries also go into the shared one.
target_compile_options(twinstep_base INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-fno-semantic-interposition>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${TWINSTEP_WARNINGS_AS_ERRORS}>>:-Werror>")

set(sanitize "")
if(TWINSTEP_SANITIZERS)
  # vptr needs type information that LibTorch's libraries hide.
  set(sanitize -fsanitize=${TWINSTEP_SANITIZERS} -fno-sanitize=vptr -fno-sanitize-recover=all)
  target_compile_options(twinstep_base INTERFACE ${sanitize} -O1 -g1)
  target_link_options(twinstep_base INTERFACE ${sanitize})
  string(REPLACE "," ";" sanitizers ${TWINSTEP_SANITIZERS})
  list(TRANSFORM sanitizers TOUPPER)
  list(TRANSFORM sanitizers PREPEND TWINSTEP_SANITIZE_)
  target_compile_definitions(twinstep_base INTERFACE ${sanitizers})
endif()

include(ci/setup/cmake/targets.cmake)

twinstep_library(twinstep_core FOLDERS harness/io harness/spec EXCEPT "io/process/"
  USES OpenSSL::Crypto)
set_property(SOURCE harness/io/version.cpp PROPERTY COMPILE_DEFINITIONS
  TWINSTEP_VERSION="${PROJECT_VERSION}")
set_property(SOURCE harness/io/version.cpp PROPERTY SKIP_PRECOMPILE_HEADERS ON) # it is quicker
add_subdirectory(optimized)
if(NOT TWINSTEP_PROGRAM)
  return()
endif()

find_package(tomlplusplus REQUIRED)
find_package(CLI11 REQUIRED)
# Only headers are used, and conda-forge's package of those has no CMake files.
find_path(TWINSTEP_BOOST_INCLUDE_DIR boost/version.hpp REQUIRED)
add_library(twinstep_boost INTERFACE)
target_include_directories(twinstep_boost SYSTEM INTERFACE ${TWINSTEP_BOOST_INCLUDE_DIR})
twinstep_library(twinstep_reference FOLDERS reference USES twinstep_core)
twinstep_library(twinstep_harness
  FOLDERS harness/cli harness/faults harness/input harness/io/process harness/judge harness/ranks
          harness/replay harness/result harness/timing harness/workflows
  EXCEPT "cli/main.cpp"
  USES twinstep_emulated twinstep_reference tomlplusplus::tomlplusplus CLI11::CLI11
       twinstep_boost)
# The harness spends its time in LibTorch and in the trainers, which are both fully optimized.
target_compile_options(twinstep_harness PRIVATE "$<$<CONFIG:Release>:${twinstep_light_optimization}>")

# The program shares these with the recorder and with the launcher.
twinstep_embed(harness/python/twinstep/noise_runs.json kNoiseRunsJson)
twinstep_embed(harness/cli/output_marks.txt kOutputMarksTxt)
target_include_directories(twinstep_harness SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)

add_executable(twinstep harness/cli/main.cpp)
target_link_libraries(twinstep PRIVATE twinstep_harness)
target_precompile_headers(twinstep REUSE_FROM twinstep_pch)

# What results say of the build. ci/build keeps the file `commit` up to date.
if(NOT EXISTS ${PROJECT_BINARY_DIR}/commit)
  file(WRITE ${PROJECT_BINARY_DIR}/commit "unknown\n")
endif()
add_custom_command(OUTPUT commit.cpp DEPENDS ${PROJECT_BINARY_DIR}/commit VERBATIM
  COMMAND sed "s/.*/namespace twinstep { const char* built_commit() { return \"&\"; } }/" commit
          > commit.cpp)
target_sources(twinstep_harness PRIVATE commit.cpp)
set_source_files_properties(${PROJECT_BINARY_DIR}/commit.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_property(SOURCE harness/result/provenance.cpp PROPERTY COMPILE_DEFINITIONS
  TWINSTEP_HIGHWAY_VERSION="${hwy_VERSION}" TWINSTEP_ONEDNN_VERSION="${dnnl_VERSION}"
  TWINSTEP_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
set_property(SOURCE harness/io/process/places.cpp PROPERTY COMPILE_DEFINITIONS
  TWINSTEP_CHECKOUT="${PROJECT_SOURCE_DIR}")

include(ci/setup/cmake/install.cmake)

if(TWINSTEP_BENCHMARKS)
  find_package(benchmark REQUIRED)
  file(GLOB_RECURSE cases CONFIGURE_DEPENDS harness/*_bench.cpp optimized/*_bench.cpp)
  add_executable(twinstep_benchmarks ${cases})
  target_link_libraries(twinstep_benchmarks PRIVATE
    twinstep_optimized twinstep_reference benchmark::benchmark)
  twinstep_compile_together(twinstep_benchmarks "[a-z]+")
  target_precompile_headers(twinstep_benchmarks REUSE_FROM twinstep_pch)
endif()

if(TWINSTEP_TESTS)
  enable_testing()
  add_subdirectory(harness/testing)
endif()
