# Finds LibTorch as the target `torch`. Installed beside the package's config, which uses it too.
#
# LibTorch's own config demands a CUDA toolkit whenever it was built with CUDA, as pip's is. So a
# build for the CPU takes just the CPU libraries of such a LibTorch.
find_library(TWINSTEP_TORCH_CPU torch_cpu HINTS "${Torch_DIR}/../../../lib")
cmake_path(GET TWINSTEP_TORCH_CPU PARENT_PATH twinstep_torch_lib)
cmake_path(GET twinstep_torch_lib PARENT_PATH twinstep_torch_root)
if(TARGET torch)
  return()
elseif(TWINSTEP_CUDA OR NOT EXISTS "${twinstep_torch_lib}/libtorch_cuda.so")
  find_package(Torch REQUIRED)
  return()
endif()

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  "${twinstep_torch_root}/include" "${twinstep_torch_root}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE "${TWINSTEP_TORCH_CPU}" "${twinstep_torch_lib}/libc10.so")
target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
