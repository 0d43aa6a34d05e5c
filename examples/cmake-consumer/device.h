/* Device memory for the example. An application would use the CUDA runtime or its framework; this
 * opens the driver itself so that it builds and starts anywhere. A failure ends the process. */

#ifndef CONSUMER_DEVICE_H
#define CONSUMER_DEVICE_H

#include <stddef.h>

/* All use the current CUDA context. The copies wait for the default stream. */
void *device_allocate(size_t bytes);
void device_free(void *device);
void device_write(void *device, const void *host, size_t bytes);
void device_read(void *host, const void *device, size_t bytes);

#endif /* CONSUMER_DEVICE_H */
