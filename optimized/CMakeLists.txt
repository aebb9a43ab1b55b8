# The Highway kernels are compiled once per SIMD target, so they keep clear of ATen and its headers.
twinstep_sources(simd_sources FOLDERS backend/cpu/simd)
add_library(twinstep_simd STATIC ${simd_sources})
target_link_libraries(twinstep_simd PUBLIC twinstep_base hwy::hwy)
# This leaves SSE2, SSE4, AVX2 and AVX-512. The others add nothing that these kernels use.
# Older Highways know fewer targets, and there SSSE3 is the lowest that has vectors.
if(hwy_VERSION VERSION_GREATER_EQUAL 1.3)
  target_compile_definitions(twinstep_base INTERFACE
    "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")
elseif(hwy_VERSION VERSION_LESS 1.0.4)
  target_compile_options(twinstep_base INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-mssse3>")
endif()

twinstep_library(twinstep_optimized
  FOLDERS ${CMAKE_CURRENT_SOURCE_DIR}
  EXCEPT "backend/(cpu/simd/|cpu/onednn_|cuda/|emulated/)|nccl|^(example|public)/"
  USES twinstep_core twinstep_simd)

if(dnnl_FOUND)
  target_sources(twinstep_optimized PRIVATE backend/cpu/onednn_matmul.cpp)
  target_link_libraries(twinstep_optimized PRIVATE DNNL::dnnl)
else()
  target_sources(twinstep_optimized PRIVATE backend/cpu/onednn_absent.cpp)
endif()

# The test device. The scheduler of its fibers is hidden from the thread sanitizer, which would take
# it for a race.
if(TWINSTEP_PROGRAM)
  twinstep_library(twinstep_emulated FOLDERS backend/emulated USES twinstep_optimized)
  set(scheduler backend/emulated/fiber.cpp backend/emulated/grid.cpp)
  set_source_files_properties(${scheduler} backend/emulated/launch.cpp PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
  if(TWINSTEP_SANITIZERS STREQUAL "thread")
    set_source_files_properties(${scheduler} PROPERTIES COMPILE_OPTIONS "-fno-sanitize=thread;-O2")
  endif()
endif()

if(TWINSTEP_CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED)
  # nvcc sees our own kernels only, and none of LibTorch's headers or flags.
  add_library(twinstep_cuda_kernels STATIC backend/cuda/launch.cu)
  target_include_directories(twinstep_cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR})
  set_target_properties(twinstep_cuda_kernels PROPERTIES
    CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Shared POSITION_INDEPENDENT_CODE ON)
  # With our own compiler, a kernel that spills registers stops the build.
  target_compile_options(twinstep_cuda_kernels PRIVATE -Xptxas=--warn-on-spills
    $<$<BOOL:${TWINSTEP_WARNINGS_AS_ERRORS}>:--Werror=all-warnings>)

  target_sources(twinstep_optimized PRIVATE
    backend/cuda/cuda_backend.cpp backend/cuda/cuda_device.cpp collectives/nccl.cpp)
  target_link_libraries(twinstep_optimized PRIVATE twinstep_cuda_kernels CUDA::cudart CUDA::cublas)
  target_include_directories(twinstep_optimized SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  target_sources(twinstep_optimized PRIVATE backend/cuda/cuda_absent.cpp collectives/nccl_absent.cpp)
endif()

# See collectives/gloo.cpp.
set(gloo_headers ${CMAKE_CURRENT_BINARY_DIR}/gloo_headers)
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT ${gloo_headers}/gloo/${header}
    CONTENT "#include \"optimized/collectives/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(collectives/gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${gloo_headers})

# twinstep::optimized: the classes of include/twinstep, with all else hidden inside, so that its
# users need LibTorch and nothing more.
twinstep_sources(public_sources FOLDERS public)
add_library(twinstep_public SHARED ${public_sources})
add_library(twinstep::optimized ALIAS twinstep_public)
file(GLOB public_headers CONFIGURE_DEPENDS include/twinstep/*.h)
target_sources(twinstep_public PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
twinstep_compile_together(twinstep_public optimized)
target_link_libraries(twinstep_public PUBLIC torch PRIVATE twinstep_optimized)
target_link_options(twinstep_public PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
# A conda environment's linker does not follow the library's own search path to what it needs.
if(TWINSTEP_TORCH_CPU)
  target_link_options(twinstep_public INTERFACE
    "$<BUILD_INTERFACE:LINKER:-rpath-link,${twinstep_torch_lib}>")
endif()
target_link_options(twinstep_public INTERFACE ${sanitize}) # their runtime goes into the program
target_compile_features(twinstep_public INTERFACE cxx_std_20)
set_target_properties(twinstep_public PROPERTIES OUTPUT_NAME twinstep EXPORT_NAME optimized
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
