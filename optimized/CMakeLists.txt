# The Highway kernels are compiled once per SIMD target, so they keep clear of ATen and its headers.
twinstep_sources(simd_sources FOLDERS backend/cpu/simd)
add_library(twinstep_simd STATIC ${simd_sources})
target_link_libraries(twinstep_simd PUBLIC twinstep_base hwy::hwy)
# This leaves SSE2, SSE4, AVX2 and AVX-512. The others add nothing that these kernels use.
target_compile_definitions(twinstep_simd PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

twinstep_library(twinstep_optimized
  FOLDERS ${CMAKE_CURRENT_SOURCE_DIR}
  EXCEPT "backend/cpu/(simd/|onednn_)"
  USES twinstep_contract twinstep_simd)

if(dnnl_FOUND)
  target_sources(twinstep_optimized PRIVATE backend/cpu/onednn_matmul.cpp)
  target_link_libraries(twinstep_optimized PRIVATE DNNL::dnnl)
else()
  target_sources(twinstep_optimized PRIVATE backend/cpu/onednn_absent.cpp)
endif()

# See zero/gloo.cpp.
set(gloo_headers ${CMAKE_CURRENT_BINARY_DIR}/gloo_headers)
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT ${gloo_headers}/gloo/${header}
    CONTENT "#include \"optimized/zero/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(zero/gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${gloo_headers})
