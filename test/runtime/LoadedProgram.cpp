#include "test/runtime/LoadedProgram.h"

#include <bit>
#include <random>

namespace te::test {

using runtime::toDevicePointer;

LoadedProgram::LoadedProgram(const runtime::Driver &driver, const char *source,
                             std::vector<const char *> options)
    : driver(driver), stream(driver.createStream()) {
  const int capability = driver.getComputeCapability();
  const std::string target =
      "--target=sm_" + std::to_string(capability) + (capability >= 90 ? "a" : "");
  options.push_back(target.c_str());
  artifact = compileAndOpen(source, options);
  te_program *loaded = nullptr;
  check(te_program_load(artifact.get(), /*flags=*/0, &loaded));
  program.reset(loaded);

  const te_artifact_info &info = *te_artifact_describe(artifact.get());
  for (size_t index = 0; index < info.num_dimensions; ++index)
    sizes.push_back(te_artifact_dimension(artifact.get(), index)->bound);
  for (size_t index = 0; index < info.num_tensors; ++index) {
    const te_tensor_info &tensor = *te_artifact_tensor(artifact.get(), index);
    tensors.push_back(allocateNans(tensor.bytes));
    if (tensor.role == TE_ROLE_STATE || tensor.type == TE_I32 || tensor.type == TE_I64)
      write(tensor.name, std::vector(tensor.bytes / sizeof(float), tensor.initial_value));
    else if (tensor.role != TE_ROLE_OUTPUT && tensor.role != TE_ROLE_GRADIENT)
      randomize(tensor.name, index);
  }
  args = {.struct_size = sizeof(te_run_args),
          .stream = stream.get(),
          .tensors = tensors.data(),
          .num_tensors = tensors.size(),
          .saved = allocateNans(info.saved_bytes),
          .saved_bytes = info.saved_bytes,
          .workspace = allocateNans(info.workspace_bytes),
          .workspace_bytes = info.workspace_bytes,
          .flags = TE_RUN_RECORD};
}

void *LoadedProgram::allocateNans(size_t bytes) {
  void *data = memory.emplace_back(driver.allocate(bytes)).get();
  TE_CHECKED(driver, cuMemsetD8Async, toDevicePointer(data), 0xFF, bytes, stream.get());
  return data;
}

size_t LoadedProgram::findTensor(const std::string &name) const {
  size_t index = 0;
  check(te_artifact_find_tensor(artifact.get(), name.c_str(), &index));
  return index;
}

void LoadedProgram::writeBytes(size_t tensor, std::span<const std::byte> bytes) {
  TE_CHECKED(driver, cuMemcpyHtoDAsync, toDevicePointer(tensors[tensor]), bytes.data(),
             bytes.size(), stream.get());
  TE_CHECKED(driver, cuStreamSynchronize, stream.get());
}

std::vector<uint8_t> LoadedProgram::readBytes(size_t tensor) {
  size_t size = 0;
  check(te_artifact_tensor_bytes(artifact.get(), tensor, sizes.data(), sizes.size(), &size));
  std::vector<uint8_t> bytes(size);
  if (size > 0)
    TE_CHECKED(driver, cuMemcpyDtoHAsync, bytes.data(), toDevicePointer(tensors[tensor]), size,
               stream.get());
  TE_CHECKED(driver, cuStreamSynchronize, stream.get());
  return bytes;
}

void LoadedProgram::randomize(const std::string &name, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<uint16_t> values(te_artifact_tensor(artifact.get(), findTensor(name))->bytes / 2);
  for (uint16_t &value : values)
    value = std::bit_cast<uint32_t>((static_cast<float>(random() % 3) - 1) / 4) >> 16;
  write(name, values);
}

std::vector<float> LoadedProgram::read(const std::string &name) {
  const std::vector<uint8_t> bytes = readBytes(findTensor(name));
  std::vector<float> values;
  for (size_t offset = 0; offset < bytes.size(); offset += 2)
    values.push_back(
        std::bit_cast<float>(uint32_t{bytes[offset]} << 16 | uint32_t{bytes[offset + 1]} << 24));
  return values;
}

std::map<std::string, std::vector<uint8_t>> LoadedProgram::readAll() {
  std::map<std::string, std::vector<uint8_t>> contents;
  for (size_t index = 0; index < tensors.size(); ++index)
    contents[te_artifact_tensor(artifact.get(), index)->name] = readBytes(index);
  return contents;
}

void LoadedProgram::run(const char *entry) {
  size_t index = 0;
  check(te_artifact_find_entry(artifact.get(), entry, &index));
  args.sizes = sizes.data();
  args.num_sizes = sizes.size();
  check(te_program_run(program.get(), index, &args));
}

void LoadedProgram::step() {
  for (size_t index = 0; index < te_artifact_describe(artifact.get())->num_entries; ++index)
    run(te_artifact_entry(artifact.get(), index)->name);
}

} // namespace te::test
