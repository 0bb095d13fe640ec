hx_add_folders(hexpert_kernels kernel/cpu)

# A tier is vector/ compiled against the simd.h in the tier's folder, plus the C files there. Nothing
# else gets its instruction-set flags, so one binary runs everywhere.
function(hx_add_cpu_tier tier)
    add_library(hexpert_${tier} OBJECT)
    hx_add_folders(hexpert_${tier} kernel/cpu/vector kernel/cpu/${tier})
    target_include_directories(hexpert_${tier} PRIVATE kernel/cpu/${tier})
    target_compile_options(hexpert_${tier} PRIVATE ${ARGN})
    if(HX_SANITIZE)
        # Instrumenting the unrolled kernels would take the compiler minutes.
        target_compile_definitions(hexpert_${tier} PRIVATE HX_INSTRUMENTED)
        target_compile_options(hexpert_${tier} PRIVATE -O1 -g1 -fno-sanitize-address-use-after-scope)
    endif()
    target_sources(hexpert_kernels PRIVATE $<TARGET_OBJECTS:hexpert_${tier}>)
endfunction()

hx_add_cpu_tier(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    hx_add_cpu_tier(avx2 -mavx2 -mfma -mf16c)
endif()
