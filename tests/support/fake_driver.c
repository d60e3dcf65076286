// Stands in for libcuda. It is compiled against the real cuda.h, so a wrong name, constant or argument shows.
// $FAKE_DRIVER is the driver's CUDA version, cuInit's status, and then each card's compute capability: "12040 0 75 80".
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

enum { VERSION, STATUS, FIRST_CARD };

static int setting(int place) {
    char *text = getenv("FAKE_DRIVER");
    while (place--) strtol(text, &text, 10);
    return strtol(text, &text, 10);
}

CUresult cuInit(unsigned int flags) { return setting(STATUS); }

CUresult cuDriverGetVersion(int *version) { *version = setting(VERSION); return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text) { *text = "the fake's reason"; return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
    for (*count = 0; setting(FIRST_CARD + *count);) ++*count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) { *device = FIRST_CARD + number; return CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "Fake sm_%d", setting(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = 24ULL << 30; return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = setting(device) / 10;
    else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = setting(device) % 10;
    else return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

// The only handle that opens has the bytes 0, 1, 2 and so on.
static const CUdeviceptr MAPPED = 0x7f0012345678;

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
    for (int at = 0; at < CU_IPC_HANDLE_SIZE; at++)
        if (handle.reserved[at] != at) return CUDA_ERROR_INVALID_HANDLE;
    *address = MAPPED;
    return flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return address == MAPPED ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
