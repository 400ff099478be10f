// As much of the CUDA driver as Triton's launcher calls. A launch goes to a callback.
#include <string.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
} Config;

void (*on_launch)(const char* name, unsigned grid, unsigned threads, unsigned shared_bytes,
                  void* stream, void** parameters);

int cuLaunchKernelEx(const Config* c, const char* name, void** parameters, void** extra) {
  if (on_launch) on_launch(name, c->grid[0], c->block[0], c->shared_bytes, c->stream, parameters);
  return 0;
}

// A function's handle is its name.
int cuModuleGetFunction(char** function, void* module, const char* name) {
  *function = strdup(name);
  return 0;
}

int cuCtxGetCurrent(void** context) { return *context = &on_launch, 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = &on_launch, 0; }
int cuModuleUnload(void* module) { return 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 49152, 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { return *value = 1024, 0; }
