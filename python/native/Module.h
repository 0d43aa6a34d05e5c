// The parts of the extension module te_mlir._native.

#ifndef TE_PYTHON_NATIVE_MODULE_H
#define TE_PYTHON_NATIVE_MODULE_H

#include <nanobind/nanobind.h>

namespace te::python {

/// MLIR's C API and that of our dialects, under their own names.
void bindIr(nanobind::module_ &module);

/// The compiler, the runtime and the interpreter.
void bindPrograms(nanobind::module_ &module);

/// What PyTorch's modules run their plans with. It comes after bindPrograms.
void bindLauncher(nanobind::module_ &module);

/// The handlers of XLA's foreign function interface.
void bindXla(nanobind::module_ &module);

} // namespace te::python

#endif // TE_PYTHON_NATIVE_MODULE_H
