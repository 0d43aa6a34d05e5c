// One run of an entry as a CUDA graph.

#ifndef TE_RUNTIME_CUDA_ENTRYGRAPH_H
#define TE_RUNTIME_CUDA_ENTRYGRAPH_H

#include "runtime/cuda/Kernels.h"

namespace te::runtime {

/// Whether `entry` only launches its own kernels, on the whole card. Those hold mere addresses, and
/// so stay valid if the caller frees its memory and gets the same address again.
bool canBuildGraph(const format::Entry &entry);

/// Adds the nodes itself, since a stream capture would fail other threads that wait for the device.
Owned<CUgraphExec> buildGraph(const Driver &driver, Kernels &kernels, const format::Entry &entry,
                              const Frame &frame);

} // namespace te::runtime

#endif // TE_RUNTIME_CUDA_ENTRYGRAPH_H
