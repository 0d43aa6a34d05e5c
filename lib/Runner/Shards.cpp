#include "te/Runner/Shards.h"

#include "Errors.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using namespace mlir::te::runner;

Shards::Shards(ModuleOp module) : grid(module) {
  for (const ProgramTensor &tensor : getProgramTensors(module))
    if (Sharding sharding = getSharding(module, tensor.entryValue.name); !sharding.empty())
      splits.try_emplace(tensor.name, Split{tensor, std::move(sharding)});
}

llvm::Expected<SmallVector<ProgramTensor>> Shards::getWholes(ModuleOp module) const {
  SmallVector<ProgramTensor> tensors = getProgramTensors(module);
  for (ProgramTensor &tensor : tensors) {
    auto split = splits.find(tensor.name);
    if (split == splits.end())
      continue;
    Type &type = tensor.entryValue.type;
    if (isa<QuantizedType>(type))
      return fail("'{0}' is quantized and split over ranks, so it has no whole that a file could "
                  "hold; run this program through the C API or Python",
                  tensor.entryValue.name.getValue());
    type =
        getTensorType(getWholeShape(getShape(type), split->second.sharding), getElementType(type));
    tensor.storage = getStorage(type).front();
  }
  return tensors;
}

const ProgramTensor &Shards::getLocal(const ProgramTensor &whole) const {
  auto split = splits.find(whole.name);
  return split == splits.end() ? whole : split->second.local;
}

Tensor Shards::take(const ProgramTensor &whole, const Tensor &value, int64_t rank) const {
  auto split = splits.find(whole.name);
  return split == splits.end() ? value : takeShard(value, split->second.sharding, grid, rank);
}

Tensor Shards::join(const ProgramTensor &whole, ArrayRef<Tensor> shards) const {
  if (auto split = splits.find(whole.name); split != splits.end())
    return joinShards(shards, split->second.sharding, grid);
  const Tensor &first = shards.front();
  bool isFlags = whole.name == kErrorFlags && isInteger(first.getType());
  if (shards.size() == 1 || (!isFlags && whole.entryValue.role != Role::Statistic))
    return first;

  if (!isInteger(first.getType())) {
    Floats maxima = first.toFloats();
    for (const Tensor &shard : shards.drop_front())
      for (auto [maximum, value] : llvm::zip_equal(maxima, shard.toFloats()))
        maximum = std::isnan(value) ? value : std::max(maximum, value);
    return Tensor::fromFloats(first.getType(), first.getShape(), maxima);
  }
  std::vector<int64_t> totals = first.toIntegers();
  for (const Tensor &shard : shards.drop_front())
    for (auto [total, value] : llvm::zip_equal(totals, shard.toIntegers()))
      total = isFlags ? total | value : total + value;
  return Tensor::fromIntegers(first.getType(), first.getShape(), totals);
}
