#include "dialects/te/Ranks.h"

#include "dialects/te/Ops.h"
#include "dialects/te/Signature.h"
#include "te/Support/Limits.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/SmallVectorExtras.h"

using namespace mlir;
using namespace mlir::te;

bool te::isCollective(Operation *op) {
  return isa_and_present<AllGatherOp, ReduceScatterOp, AllReduceOp, AllToAllOp, AllToAllVOp,
                         RingExchangeOp>(op);
}

bool te::isStarted(Operation *op) { return isCollective(op) && op->hasAttr("start"); }

RankGroupAttr te::getRanks(Operation *op) { return op->getAttrOfType<RankGroupAttr>("ranks"); }

Value te::createRank(ImplicitLocOpBuilder &builder, RankGroupAttr ranks) {
  Type i32 = builder.getI32Type();
  Value all = IotaOp::create(builder, getTensorType(Dim{ranks.getSize()}, i32), /*axis=*/0);
  return ReshapeOp::create(builder, RankedTensorType::get({}, i32),
                           ChunkOp::create(builder, getTensorType(Dim{1}, i32), all, ranks));
}

Value te::createOwnSeed(ImplicitLocOpBuilder &builder, Value seed, RankGroupAttr ranks) {
  Value seeds = SplitSeedOp::create(builder, getWholeType(seed.getType(), ranks.getSize()), seed);
  return ChunkOp::create(builder, seed.getType(), seeds, ranks);
}

SmallVector<RankGroupAttr> te::getRankGroups(ModuleOp module) {
  SetVector<RankGroupAttr, SmallVector<RankGroupAttr>> found;
  AttrTypeWalker walker;
  walker.addWalk([&](RankGroupAttr group) { found.insert(group); });
  auto addShardings = [&](ArrayAttr entryValues) {
    for (Attribute attrs : entryValues ? entryValues.getValue() : ArrayRef<Attribute>())
      if (Attribute sharding = cast<DictionaryAttr>(attrs).get(kShardingAttr))
        walker.walk(sharding);
  };
  // Asking every op for all its attributes would build, and keep, a dictionary for each.
  for (Operation &member : *module.getBody()) {
    if (auto function = dyn_cast<func::FuncOp>(member)) {
      addShardings(function.getAllArgAttrs());
      addShardings(function.getAllResultAttrs());
    }
    for (Region &body : member.getRegions())
      for (Operation &op : body.getOps())
        if (RankGroupAttr group = getRanks(&op))
          found.insert(group);
  }
  SmallVector<RankGroupAttr> groups = found.takeVector();
  llvm::sort(groups, [](RankGroupAttr a, RankGroupAttr b) {
    return std::pair(a.getName(), a.getSize()) < std::pair(b.getName(), b.getSize());
  });
  return groups;
}

LogicalResult te::verifyRankGroups(ModuleOp module) {
  SmallVector<RankGroupAttr> groups = getRankGroups(module);
  for (auto [first, second] : llvm::zip(groups, llvm::drop_begin(groups, groups.empty() ? 0 : 1)))
    if (first.getName() == second.getName())
      return emitError(module.getLoc())
             << "the group \"" << first.getName() << "\" has the sizes " << first.getSize()
             << " and " << second.getSize() << "; give it one size, or use two names";
  int64_t ranks = 1;
  for (RankGroupAttr group : groups)
    if (ranks *= group.getSize(); ranks > limits::kRanks)
      return emitError(module.getLoc())
             << "the groups make " << ranks << " ranks or more, but the limit is " << limits::kRanks
             << "; use smaller groups";
  return success();
}

static Type withFirstSize(Type type, int64_t size) {
  Shape shape = getShape(type);
  shape.front().bound = size;
  return withShape(type, shape);
}

Type te::getChunkType(Type whole, int64_t count) {
  return withFirstSize(whole, getShape(whole).front().bound / count);
}

Type te::getWholeType(Type chunk, int64_t count) {
  return withFirstSize(chunk, getShape(chunk).front().bound * count);
}

Sharding te::getSharding(ModuleOp module, StringRef name) {
  for (auto entry : module.getOps<func::FuncOp>()) {
    for (unsigned index : llvm::seq(entry.getNumArguments()))
      if (auto splits = entry.getArgAttrOfType<ArrayAttr>(index, kShardingAttr);
          splits && getEntryArgument(entry, index).name == name)
        return Sharding(splits.getAsRange<SplitAttr>());
    for (unsigned index : llvm::seq(entry.getNumResults()))
      if (auto splits = entry.getResultAttrOfType<ArrayAttr>(index, kShardingAttr);
          splits && getEntryResult(entry, index).name == name)
        return Sharding(splits.getAsRange<SplitAttr>());
  }
  return {};
}

Shape te::getWholeShape(ArrayRef<Dim> local, ArrayRef<SplitAttr> sharding) {
  Shape shape(local);
  for (SplitAttr split : sharding)
    shape[split.getAxis()].bound *= split.getRanks().getSize();
  return shape;
}

int64_t RankGrid::getSize() const {
  return llvm::product_of(
      llvm::map_range(groups, [](RankGroupAttr group) { return group.getSize(); }));
}

int64_t RankGrid::getStride(RankGroupAttr group) const {
  assert(llvm::is_contained(groups, group));
  int64_t stride = 1;
  for (const auto *later = llvm::find(groups, group) + 1; later != groups.end(); ++later)
    stride *= later->getSize();
  return stride;
}

int64_t RankGrid::getRank(int64_t worldRank, RankGroupAttr group) const {
  return worldRank / getStride(group) % group.getSize();
}

SmallVector<int64_t> RankGrid::getMembers(int64_t worldRank, RankGroupAttr group) const {
  int64_t stride = getStride(group), first = worldRank - getRank(worldRank, group) * stride;
  return llvm::map_to_vector(llvm::seq(group.getSize()),
                             [&](int64_t rank) { return first + rank * stride; });
}
