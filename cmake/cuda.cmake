# The cuda provider. The runtime is linked statically and finds the driver when a GPU is first used.

if(NOT RAPT_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" capabilities "${capabilities}")
  list(TRANSFORM capabilities REPLACE "[.\n]" "")
  list(TRANSFORM capabilities REPLACE "^90$" "90a")
  list(REMOVE_DUPLICATES capabilities)
  set(RAPT_CUDA_ARCHITECTURES ${capabilities})
endif()
if(NOT RAPT_CUDA_ARCHITECTURES)
  set(RAPT_CUDA_ARCHITECTURES 80 90a)
endif()
message(STATUS "Rapt: CUDA architectures ${RAPT_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
set_target_properties(rapt_objects PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

find_package(CUDAToolkit REQUIRED)
get_target_property(cuda_runtime CUDA::cudart_static IMPORTED_LOCATION)
list(PREPEND system_libraries ${cuda_runtime} rt stdc++)

set(cuda_options -Xcompiler=-Wall,-fno-exceptions $<$<BOOL:${RAPT_TESTS}>:-lineinfo>)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND cuda_options --compress-mode=size)
endif()
foreach(architecture IN LISTS RAPT_CUDA_ARCHITECTURES)
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
set(plain ${RAPT_CUDA_ARCHITECTURES})
list(FILTER plain INCLUDE REGEX "^[0-9]+$")
if(plain) # PTX lets later GPUs run the same kernels
  list(SORT plain COMPARE NATURAL)
  list(GET plain 0 oldest)
  list(APPEND targets -gencode=arch=compute_${oldest},code=compute_${oldest})
endif()
if(RAPT_STRICT)
  list(APPEND cuda_options -Werror=all-warnings)
endif()

set(sources
  src/cuda/context.cu src/cuda/decode/cluster.cu src/cuda/decode/decode.cu src/cuda/merge.cu src/cuda/plain.cu
  src/cuda/prefill.cu src/cuda/provider.cu src/cuda/store.cu src/cuda/lightning/chunked.cu
  src/cuda/lightning/recurrent.cu src/cuda/lightning/step.cu)
target_sources(rapt_objects PRIVATE ${sources})
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${targets}")
if("90a" IN_LIST RAPT_CUDA_ARCHITECTURES)
  target_sources(rapt_objects PRIVATE src/cuda/hopper/prefill.cu)
  set_source_files_properties(src/cuda/hopper/prefill.cu PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
endif()
if(RAPT_STRICT) # prefill.cu is left out: at D = 128 it keeps ten values on the stack to have tiles of 64 keys
  set_property(SOURCE src/cuda/decode/cluster.cu src/cuda/decode/decode.cu src/cuda/hopper/prefill.cu
               src/cuda/lightning/chunked.cu src/cuda/lightning/recurrent.cu src/cuda/lightning/step.cu
               APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-spills)
  set_property(SOURCE src/cuda/decode/cluster.cu src/cuda/decode/decode.cu # for params_in()
               APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warn-on-local-memory-usage)
endif()
target_compile_definitions(rapt_objects PRIVATE "RAPT_HOPPER=$<IN_LIST:90a,${RAPT_CUDA_ARCHITECTURES}>")
target_compile_options(rapt_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
list(TRANSFORM RAPT_CUDA_ARCHITECTURES PREPEND "sm_" OUTPUT_VARIABLE names)
list(JOIN names " " names)
set_source_files_properties(src/cuda/context.cu PROPERTIES COMPILE_DEFINITIONS "RAPT_CUDA_ARCHITECTURES=\"${names}\"")
