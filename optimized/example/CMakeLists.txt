# A project of its own, as a user's would be.
cmake_minimum_required(VERSION 3.24)
project(twinstep_example LANGUAGES CXX)

set(TWINSTEP_GIT "" CACHE STRING "A git URL to fetch Twinstep from, in place of an installed one")
set(TWINSTEP_GIT_TAG main CACHE STRING "The revision to fetch")
if(TWINSTEP_GIT)
  include(FetchContent)
  FetchContent_Declare(twinstep GIT_REPOSITORY "${TWINSTEP_GIT}" GIT_TAG ${TWINSTEP_GIT_TAG})
  FetchContent_MakeAvailable(twinstep)
else()
  find_package(twinstep REQUIRED)
endif()

add_executable(own_loop own_loop.cpp)
target_link_libraries(own_loop PRIVATE twinstep::optimized)
