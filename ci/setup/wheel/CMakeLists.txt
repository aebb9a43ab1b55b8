# What scikit-build-core builds for pip. The program is compiled by ci/build, as in a clone, so that
# a wheel has the same compiler and libraries, and gives the same verdicts.
cmake_minimum_required(VERSION 3.24)
project(twinstep_wheel LANGUAGES NONE)
find_package(Python REQUIRED COMPONENTS Interpreter)

install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/bundle.py]]
          \"\${CMAKE_INSTALL_PREFIX}/twinstep/_program\")")
