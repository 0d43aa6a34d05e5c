// Opens NVIDIA's libraries at run time, so that programs start on machines without them.

#ifndef TE_RUNTIME_CUDA_DYNAMICLIBRARY_H
#define TE_RUNTIME_CUDA_DYNAMICLIBRARY_H

#include <string>

namespace te::runtime {

/// Its methods throw an Error with the code TE_UNAVAILABLE. A library is never closed again.
class DynamicLibrary {
public:
  /// Takes the copy that the process already has, or the dynamic loader's, or the one in
  /// $CUDA_HOME, /usr/local/cuda or, outside a wheel, the CUDA of the build. `product` names it in
  /// messages.
  DynamicLibrary(const char *soname, std::string product);

  void *getHandle() const { return handle; }
  std::string getPath() const;

  /// Fails, saying that this copy is the version `found`.
  [[noreturn]] void refuse(const std::string &found) const;

  template <typename Function>
  Function *lookUp(const char *symbol) const {
    return reinterpret_cast<Function *>(lookUpAddress(symbol));
  }

private:
  void *lookUpAddress(const char *symbol) const;

  void *handle;
  std::string product;
};

} // namespace te::runtime

/// Declares a member that points to the function `name` of the member `library`. A header's macro
/// that renames the function to a later version, as cuda.h has many, renames both.
#define TE_LIBRARY_FUNCTION(name)                                                                  \
  decltype(::name) *const name = library.lookUp<decltype(::name)>(TE_SYMBOL_NAME(name))
#define TE_SYMBOL_NAME(name) #name

#endif // TE_RUNTIME_CUDA_DYNAMICLIBRARY_H
