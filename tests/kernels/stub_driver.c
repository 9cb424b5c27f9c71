// A stand-in for libcuda that runs nothing, and hands each launch to a callback.
#include <stdint.h>
#include <string.h>

typedef void (*OnLaunch)(unsigned *sizes, void *stream, uintptr_t function, void **parameters);
typedef struct { unsigned sizes[7]; void *stream; } Config;  // grid, block and shared memory
OnLaunch on_launch;
static uintptr_t functions;

int cuLaunchKernelEx(Config *config, uintptr_t function, void **parameters, void **extra) {
  on_launch(config->sizes, config->stream, function, parameters);
  return 0;
}

int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address,
                           uint64_t *shape, uint64_t *strides, unsigned *box, unsigned *steps,
                           int interleave, int swizzle, int promotion, int padding) {
  memset(map, 0, 128);
  map[0] = address;
  map[15] = type | swizzle << 8 | padding << 16;
  for (unsigned i = 0; i < rank; i++) {
    map[2 + i] = shape[i] | (uint64_t)box[i] << 48;
    map[8 + i] = i + 1 < rank ? strides[i] : 0;
  }
  return 0;
}

int cuModuleGetFunction(uintptr_t *function) { *function = ++functions; return 0; }
int cuModuleLoadData(uintptr_t *module) { *module = 1; return 0; }
int cuCtxGetCurrent(uintptr_t *context) { *context = 1; return 0; }
int cuPointerGetAttribute(uint64_t *found, int which, uint64_t address) { *found = address; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuDriverGetVersion(int *version) { *version = 99000; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuInit) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuStreamIsCapturing)
