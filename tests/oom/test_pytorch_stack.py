"""What the libraries that docs/oom.md lists say when an allocation fails, and their look-alikes.

The wordings are from the libraries' strings and sources, with values filled in. They are model-labelled.
Messages that differ only in the name of what was allocated appear once.
"""

import pytest

from tests.oom.test_classify import verdict

NCCL = "node1:41:52 [0] alloc.cc:61 NCCL WARN "
ASSERT = ' INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{}.cpp":594, please report a bug to PyTorch.'
NVML = "failed; omitting per-process memory info from CUDA out-of-memory messages."
WARP = "Failed to allocate 4096 bytes on device 'cuda:0'"
CAPTURE = ":  Failed to allocate memory during graph capture because memory pools are not "

MESSAGES = {
    "PyTorch on CUDA": {
        "oom device": [
            "CUDA out of memory. Tried to allocate more than 1EB memory.",
            "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
            "per_process_memory_fraction limit.",
            "Allocation on device 0 would exceed allowed memory. (out of memory)",
            "expandable_segments: memory mapping failed with OOM on device 0 while trying to map 4096 bytes",
            "CUDA driver error: out of memory",
            "CUDA ran out of memory outside PyTorch's allocator. If this workload uses many dynamic shapes, "
            "cuDNN may need additional device memory to JIT-compile shape-specialized kernels.",
            "Not enough memory for workspace!",
            "OOM trying to allocate workspace for cublaslt",
            "Error Memory Allocation failed",
            "temporary_buffer::allocate: get_temporary_buffer failed",
            "ncclMemAlloc failed",
            "nvshmem_malloc failed",
            "[_use_uvm] FAILED to allocate 4096 bytes (0.00 GiB) via UVM.",
            "failed to allocate pinned GPU Memory",
            "cannot allocate memory on GPU device",
            "cusparse: allocation failed",
            "device memory allocation fail",
        ],
        "oom None": ["Out of memory allocating 4096 bytes"],
        "oom host": [
            "C10 Out of Memory. Trying to allocate 4096 bytes",
            "cannot allocate memory on CPU host",
            "Could not allocate memory for Tensor SizesAndStrides!",
            "Could not allocate weak reference!",
            "cpp_function::cpp_function(): Could not allocate instance method object",
            "Failed to allocate a Tensor object",
            "make_static_property_type(): error allocating type!",
            "failed to allocate 256 bytes for Sigmoid lookup table",
            "Could not initialize NNPACK! Reason: Out of memory.",
            "SPARSE_STATUS_ALLOC_FAILED",
            "Fatal error: Memory cannot be allocated/deallocated.",
            "Intel oneMKL DFTI ERROR: Not enough memory to allocate",
            "Intel oneMKL INTERNAL ERROR: Not enough work memory in function dsyevd",
            "Intel oneMKL Extended Eigensolvers ERROR: Problem with internal memory allocation",
        ],
        "oom shm": [
            "unable to allocate shared memory(shm) for file </torch_1_2_0>: No space left on device (28)",
            "Couldn't allocate shared memory segment: No space left on device",
        ],
        "oom shm final": [
            "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared "
            "memory (shm).",
        ],
        "maybe device": [
            "free_upper_bound + pytorch_used_bytes[device] <= device_total"
            + ASSERT.format("CUDAMallocAsyncAllocator"),
        ],
        "not": [
            f"nvmlInit_v2 {NVML}",
            f"nvmlDeviceGetComputeRunningProcesses {NVML}",
            "Could not allocate CUDA storage at exact address 0x7f0000000000",
            "Could not allocate memory with FABRIC handle, falling back to fd handle exchange",
            "[cudaMallocAsync] recovered from an allocation failure by trimming the pool and retrying.",
            "cudaMallocAsync does not yet support attachOutOfMemoryObserver.",
            "Requested unified CUBLASLT workspace size of 8192 bytes exceeds CUBLAS workspace size of 4096",
            "Requested shmem_size exceeds sharedMemPerBlock limit! Reducing max_threads...",
            "magma_dgetrf_batched: error out of shared memory",
            "instance allocation failed: new instance has no pybind11-registered base types",
            "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device "
            "error.",
        ],
    },
    "NVIDIA's math libraries and compilers": {
        "oom device": [
            "CUSOLVER_STATUS_ALLOC_FAILED",
            "CUSPARSE_STATUS_ALLOC_FAILED",
            "CUTENSOR_STATUS_ALLOC_FAILED",
            "CURAND_STATUS_ALLOCATION_FAILED",
            "cuFFT error: CUFFT_ALLOC_FAILED",
            "CUDA error: allocation failed when calling `cusparseCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "GPU memory allocation failed for persistent buffer",
            "Failed to allocate device ptr for result #0",
            "the resource allocation failed",
            "NVRTC_ERROR_OUT_OF_MEMORY",
            "CUPTI_ERROR_OUT_OF_MEMORY",
        ],
        "oom host": [
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
            "Failed to allocate host memory for creating an engine",
            "failed to allocate 4096 bytes on host",
            "malloc(4096) failure in cusolverDnCreate",
            "ptxas fatal   : Memory allocation failure",
            "An allocation failure occurred; heap memory may be exhausted.",
        ],
        "oom host final": ["LLVM ERROR: out of memory"],
        "maybe device": [
            "CUDA error: insufficient resources when calling `cusparseSpGEMM_compute(handle)`",
            "CUTENSOR_STATUS_INSUFFICIENT_WORKSPACE",
        ],
        "not": [
            "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
            "Register allocation failed with register count of '255'. Compile the program with a higher "
            "register target",
            "Kernel request for shared memory is exceeding the shared memory in the GPU",
            "Insufficient Shared Memory capacity for compute capability 90",
            "fail to alloc scratch memory on smem for atomicCAS",
            "allocated tmem out of resource: 1024",
        ],
    },
    "NCCL, NVSHMEM and cuFile": {
        "oom device": [
            "nvshmem malloc failed (hint: check if total allocation has exceeded NVSHMEM symmetric size",
            "allocate_physical_memory_to_heap failed",
            "cuMemAlloc failed",
        ],
        "oom device final": [
            f"{NCCL}Cuda failure 2 'out of memory'",
            f"{NCCL}Failed to CUDA calloc async 4096 bytes",
            f"{NCCL}Failed to CUDA malloc 4096 bytes",
            f"{NCCL}Allocation failed. No suitable space found to accommodate size=0x20 within limit=0x10",
            f"{NCCL}Failed to alloc gpu memory for qp_gpu",
        ],
        "oom host final": [
            f"{NCCL}Failed to malloc 4096 bytes",
            f"{NCCL}Failed to CUDA host alloc 4096 bytes",
            f"{NCCL}Failed to allocate CPU memory",
            f"{NCCL}MemManager: Failed to allocate CPU backup for offload",
            f"{NCCL}Unrecoverable error detected: malloc(size=4096) returned null.",
            f"{NCCL}Intrusive address map initialization failed: calloc(4096 entries) returned null",
        ],
        "maybe host final": [
            "nvshmemi_psync_pool allocation failed",
            "cuFile error allocating posix buffer",
            "cuFileHandleRegister error, failed to allocate file object",
        ],
        "not": [
            f"{NCCL}Call to ibv_alloc_pd failed with error Cannot allocate memory",
            f"{NCCL}NET/IB : unable to allocate requests",
            f"{NCCL}NET/IB : Cannot allocate any more virtual devices (32)",
            f"{NCCL}cudaArch 900 dynamic smem 82240 exceeds device/fn maxSharedMem 49152",
            "GDRCopy not enabled, can't allocate memory type DOCA_GPU_MEM_TYPE_GPU_CPU. Using "
            "DOCA_GPU_MEM_TYPE_CPU_GPU mode instead",
            "device mlx5_0 cannot allocate buffer on the specified memory type. Skipping...",
            "Unable to allocate enough teams for fcollect.",
        ],
    },
    "Triton and inductor": {
        "oom device": [
            "Triton Error [CUDA]: out of memory",
            "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
            "Triton Error [ZE]: 1879048195",
            "L0 runtime error: 70000003",
        ],
        "oom host": ["Triton Error [ZE]: 0x70000002", "L0 runtime error: 70000002", "aligned_alloc failed"],
        "not": [
            "Triton Error [ZE]: 0x70000004",
            "out of resource: shared memory, Required: 131072, Hardware limit: 101376.",
            "out of resource: tensor memory, Required: 1024, Hardware limit: 512.",
            "MemoryError: Not enough smem capacity to allocate all the tensors.",
            "Kernel requires a runtime memory allocation, but no allocator was set.",
            "couldn't allocate output register for constraint 'r'",
        ],
    },
    "MPS": {
        "oom device": [
            "MPS backend out of memory (MPS allocated: 9.06 GiB, other allocations: 1.00 GiB, max allowed: "
            "9.07 GiB). Tried to allocate 1.00 GiB on private pool.",
            "Invalid buffer size: 12.00 GiB",
            "Failed to allocate memory on MPS device",
        ],
        "oom host": ["Out of heap memory."],
        "maybe host": ["System unable to allocate necessary resources for OMP thread:"],
        "maybe None": [
            "MPSGraph does not support tensor dims larger than INT_MAX",
            "Output dim sizes larger than 2**32 elements for matmul not supported on MPS device.",
        ],
        "not": [
            "linalg.svd: matrix too large to stage in MPS threadgroup memory (65536 bytes); falling back "
            "to CPU."
        ],
    },
    "ROCm": {
        "oom device": [
            "hipErrorOutOfMemory",
            "hipErrorMemoryAllocation",
            "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
            "HIPFFT_ALLOC_FAILED",
            "HIPRAND_STATUS_ALLOCATION_FAILED",
            "HIPRTC_ERROR_OUT_OF_MEMORY",
            "rocblas_status_memory_error",
            "rocsparse_status_memory_error",
            "miopenStatusAllocFailed",
            "Memory not available to allocate buffer: 655360",
            "Hip error creating buffer 655360: out of memory",
        ],
        "maybe device": [
            "HSA_STATUS_ERROR_OUT_OF_RESOURCES: The runtime failed to allocate the necessary resources."
        ],
        "not": ["hipErrorLaunchOutOfResources"],
    },
    "XPU": {
        "oom device": [
            "XPU out of memory. Tried to allocate 8.00 GiB. GPU 0 has a total capacity of 15.11 GiB.",
            "level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
            "cannot allocate memory on Intel(R) Data Center GPU Max 1550",
            "cannot allocate memory on Intel(R) Arc(TM) A770 Graphics",
        ],
        "oom device final": [
            "|CCL_ERROR| worker.cpp:338 ccl_worker_func: worker 0 caught internal exception: oneCCL: "
            "ze_call.cpp:28 do_call: EXCEPTION: ze error at zeCommandQueueExecuteCommandLists, code: "
            "ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
        ],
        "oom host": ["UR_RESULT_ERROR_OUT_OF_HOST_MEMORY", "cannot allocate memory on host"],
    },
    "cuEquivariance": {
        "oom device": ["Kernel launch failed for 'tensor_product': CUDA_ERROR_OUT_OF_MEMORY - out of memory"],
        "oom host": [
            "nanobind: malloc() failed!",
            "scoped_pymalloc(): could not allocate 4096 bytes of memory!",
        ],
        "not": [
            "Kernel launch failed for 'tensor_product': CUDA_ERROR_INVALID_HANDLE - invalid resource handle",
            "the projected head dimension exceeds the flash shared-memory limit",
        ],
    },
    "Warp": {
        "oom device": [
            WARP,
            "Failed to allocate 4096 bytes with CudaManagedAllocator on device 'cuda:0'",
            "Warp error: failed to allocate native BVH storage for cuBQL conversion",
            "Warp APIC error: Failed to allocate 4096 bytes of scan scratch: 2",
        ],
        "oom host": [
            "Failed to allocate 4096 bytes on device 'cpu'",
            "Failed to allocate a CPU staging buffer during graph capture",
            "Warp failed to allocate CPU block scheduler state",
            "Warp CPU tile sort temporary allocation failed",
        ],
        "maybe None": [
            "Deterministic mode cannot allocate temporary storage for array 'forces'. Cause: this launch "
            "needs 4000000000 atomic-update slots, but Warp supports at most 2147483647."
        ],
        "not": [
            f"{WARP}{CAPTURE}enabled on device 'cuda:0'.",
            f"{WARP}{CAPTURE}supported on device 'cuda:0'.",
            "Warp warning: wp_free_device_async: failed to find memory allocation node",
        ],
    },
    "CuPy": {
        "oom device": [
            "Out of memory allocating 1,024 bytes (allocated so far: 0 bytes).",
            "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 1,024 bytes",
            "cudaErrorMemoryAllocation: out of memory",
            "allocate failed to allocate with cudaMallocAsync",
            "Failed to allocate managed memory",
        ],
        "oom host": ["unable to allocate array data.", "Failed to allocate memory for scalar"],
        "not": [
            "Using synchronous transfer as pinned memory (4096 bytes) could not be allocated. This generally "
            "occurs because of insufficient host memory. The original error was: cudaErrorMemoryAllocation: "
            "out of memory",
            "Device 0 failed to allocate 4096 bytes for stream 0, retrying after freeing cached allocations",
            "portable dynamic shared memory limit exceeded",
        ],
    },
}


@pytest.mark.parametrize("library", MESSAGES)
def test_messages_as_text_and_as_errors(library):
    expected = {message: label for label, messages in MESSAGES[library].items() for message in messages}
    assert {message: verdict(message) for message in expected} == expected
    assert {message: verdict(RuntimeError(message)) for message in expected} == expected
