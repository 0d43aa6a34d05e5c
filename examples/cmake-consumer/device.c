#include "device.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *find(const char *name) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *function = driver ? dlsym(driver, name) : NULL;
  if (!function) {
    fprintf(stderr, "error: %s\n", dlerror());
    exit(EXIT_FAILURE);
  }
  return function;
}

static void check(int result, const char *action) {
  if (result != 0) {
    fprintf(stderr, "error: %s gave CUDA error %d\n", action, result);
    exit(EXIT_FAILURE);
  }
}

typedef int Allocate(void **, size_t);
typedef int Free(void *);
typedef int Copy(void *, const void *, size_t);

void *device_allocate(size_t bytes) {
  void *device = NULL;
  if (bytes > 0)
    check(((Allocate *)find("cuMemAlloc_v2"))(&device, bytes), "allocating");
  return device;
}

void device_free(void *device) {
  if (device)
    check(((Free *)find("cuMemFree_v2"))(device), "freeing");
}

void device_write(void *device, const void *host, size_t bytes) {
  check(((Copy *)find("cuMemcpyHtoD_v2"))(device, host, bytes), "copying to the device");
}

void device_read(void *host, const void *device, size_t bytes) {
  check(((Copy *)find("cuMemcpyDtoH_v2"))(host, device, bytes), "copying from the device");
}
