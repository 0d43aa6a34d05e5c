#include "ArtifactWriter.h"

#include "dialects/plan/Streams.h"
#include "dialects/te/Ranks.h"
#include "dialects/te/Signature.h"
#include "runtime/core/Artifact.h"
#include "runtime/core/Error.h"
#include "runtime/format/Format.h"
#include "llvm/ADT/TypeSwitch.h"

#include <map>

namespace mlir::te {
namespace {

namespace format = ::te::format;

static_assert(plan::kStreams == format::kStreams &&
              plan::kCommunicationStream == format::kCommunicationStream);

template <class Table>
Table &append(std::vector<std::unique_ptr<Table>> &tables) {
  return *tables.emplace_back(std::make_unique<Table>());
}

std::optional<format::DataType> getDataType(Type element) {
  using enum format::DataType;
  if (element.isInteger(1))
    return Bool;
  if (element.isInteger(32) || element.isInteger(64))
    return element.isInteger(32) ? I32 : I64;
  return TypeSwitch<Type, std::optional<format::DataType>>(element)
      .Case([](Float32Type) { return F32; })
      .Case([](Float16Type) { return F16; })
      .Case([](BFloat16Type) { return BF16; })
      .Case([](Float8E4M3FNType) { return F8E4M3; })
      .Case([](Float8E5M2Type) { return F8E5M2; })
      .Case([](Float8E8M0FNUType) { return F8E8M0; })
      .Case([](Float4E2M1FNType) { return F4E2M1; })
      .Default(std::nullopt);
}

format::Role getRole(Role role) {
  switch (role) {
  case Role::Input:
    return format::Role::Input;
  case Role::Parameter:
    return format::Role::Parameter;
  case Role::Output:
    return format::Role::Output;
  case Role::OutputGradient:
    return format::Role::OutputGradient;
  case Role::Gradient:
    return format::Role::Gradient;
  case Role::State:
    return format::Role::State;
  case Role::PreparedWeight:
    return format::Role::PreparedWeight;
  case Role::Statistic:
    return format::Role::Statistic;
  case Role::Saved:
  case Role::Record:
    break;
  }
  llvm_unreachable("saved values and the record flag are not tensors of the program");
}

/// Fills in a Program. Only a hand-written plan can hold what the format cannot: the writer then
/// emits an error and goes on with a stand-in, and its work is thrown away.
class ProgramWriter {
public:
  ProgramWriter(ModuleOp module, const llvm::StringMap<KernelBinary> &binaries)
      : module(module), binaries(binaries), symbols(module), dims(module) {}

  LogicalResult write() {
    for (Dim dim : dims.getDims()) {
      format::DimensionT &dimension = append(program.dimensions);
      dimension.name = dim.name.str();
      dimension.bound = dim.bound;
    }
    for (RankGroupAttr ranks : getRankGroups(module))
      addGroup(ranks);
    for (const ProgramTensor &tensor : getProgramTensors(module))
      addTensor(tensor);
    for (auto op : module.getOps<plan::EntryOp>())
      addEntry(op);
    // Collectives transfer the bytes of the bounds.
    if (program.groups.empty())
      addSavedValues();
    program.saved_bytes = plan::getArenaBytes(module, plan::Space::Saved);
    program.workspace_bytes = plan::getArenaBytes(module, plan::Space::Workspace);
    return success(sound);
  }

  format::ProgramT program;

private:
  InFlightDiagnostic refuse() {
    sound = false;
    return emitError(module.getLoc(), "an artifact cannot hold ");
  }

  format::DataType convert(Type element) {
    std::optional<format::DataType> type = getDataType(element);
    if (!type)
      refuse() << "elements of type " << element;
    return type.value_or(format::DataType::F32);
  }

  uint32_t addSize(AffineExpr size) {
    if (auto found = sizeIndices.find(size); found != sizeIndices.end())
      return found->second;
    format::Size node;
    auto combine = [&](format::SizeOp op) {
      uint32_t lhs = addSize(cast<AffineBinaryOpExpr>(size).getLHS());
      node = {op, lhs, addSize(cast<AffineBinaryOpExpr>(size).getRHS())};
    };
    if (auto constant = dyn_cast<AffineConstantExpr>(size))
      node = {format::SizeOp::Constant, constant.getValue(), 0};
    else if (auto symbol = dyn_cast<AffineSymbolExpr>(size))
      node = {format::SizeOp::Dimension, symbol.getPosition(), 0};
    else if (size.getKind() == AffineExprKind::Add)
      combine(format::SizeOp::Add);
    else if (size.getKind() == AffineExprKind::Mul)
      combine(format::SizeOp::Multiply);
    else if (size.getKind() == AffineExprKind::CeilDiv)
      combine(format::SizeOp::CeilDivide);
    else
      refuse() << "a size that is not made of symbols, +, * and ceildiv";
    program.sizes.push_back(node);
    return sizeIndices[size] = program.sizes.size() - 1;
  }

  void addGroup(RankGroupAttr ranks) {
    groupIndices[ranks] = program.groups.size();
    format::GroupT &group = append(program.groups);
    group.name = StringRef(ranks.getName()).str();
    group.ranks = ranks.getSize();
    for (auto entry : module.getOps<plan::EntryOp>())
      if (llvm::any_of(entry.getOps<plan::CollectiveOp>(), [&](plan::CollectiveOp collective) {
            return collective.getRanks() == ranks && collective.getOverlapped();
          }))
        for (Operation &op : *entry.getBody())
          group.spare_sms = std::max<uint32_t>(group.spare_sms, plan::getSpareSms(&op));
  }

  void addTensor(const ProgramTensor &source) {
    const Storage &storage = source.storage;
    tensorIndices[source.name] = program.tensors.size();
    format::TensorT &tensor = append(program.tensors);
    tensor.name = source.name;
    tensor.role = getRole(source.entryValue.role);
    tensor.type = convert(storage.elementType);
    tensor.initial_value = source.initialValue;
    for (Dim dim : storage.shape)
      tensor.shape.push_back(addSize(dims.getElements(dim)));
    if (isa<QuantizedType>(source.entryValue.type) && source.part == kCodesPart)
      tensor.row_pitch = storage.pitch;
    tensor.bytes = addSize(getLiveBytes(source.entryValue.type, source.part));
  }

  /// Of a buffer of a value. Only its rows shrink, since its pitch is that of the bounds.
  AffineExpr getLiveBytes(Type type, unsigned part) const {
    Storage storage = getStorage(type)[part];
    ArrayRef<Dim> shape = storage.shape;
    auto quantized = dyn_cast<QuantizedType>(type);
    if (!quantized || part != kCodesPart)
      return dims.getElements(shape) * getElementBytes(storage.elementType);
    AffineExpr rows =
        dims.getElements(quantized.isTransposed() ? shape.take_front() : shape.drop_back());
    return rows.ceilDiv(kQuantizedPadding) *
           getPackedBytes(storage.elementType, kQuantizedPadding * storage.pitch);
  }

  /// The live length of each saved buffer that may be shorter than at the bounds, by its name.
  llvm::StringMap<AffineExpr> findSavedLengths() {
    llvm::StringMap<AffineExpr> lengths;
    for (auto entry : module.getOps<func::FuncOp>())
      for (unsigned index : llvm::seq(entry.getNumResults()))
        if (EntryValue value = getEntryResult(entry, index); value.role == Role::Saved)
          for (unsigned part : llvm::seq(getStorage(value.type).size()))
            lengths[getPartName(value, part)] = getLiveBytes(value.type, part);
    // A clear that was folded into a kernel has the length of the bounds.
    module.walk([&](plan::LaunchOp launch) {
      for (auto call : plan::getKernel(launch, symbols).getOps<kernel::DeviceCallOp>()) {
        if (call.getCallee() != "clear")
          continue;
        unsigned operand = cast<BlockArgument>(call.getBuffers().front()).getArgNumber();
        if (StringAttr name = plan::getBuffer(launch->getOperand(operand)).getNameAttr())
          lengths.erase(name);
      }
    });
    return lengths;
  }

  void addSavedValues() {
    llvm::StringMap<AffineExpr> lengths = findSavedLengths();
    std::map<int64_t, AffineExpr> byPlace;
    for (auto entry : module.getOps<plan::EntryOp>()) {
      for (auto buffer : entry.getOps<plan::BufferOp>()) {
        auto bytes = int64_t(buffer.getBytes());
        if (buffer.getSpace() != plan::Space::Saved || bytes == 0)
          continue;
        AffineExpr live = lengths.lookup(buffer.getNameAttr());
        byPlace[buffer.getOffsetAttr().getInt()] =
            live && dims.getBound(live) == bytes
                ? live
                : getAffineConstantExpr(bytes, module.getContext());
      }
    }
    for (auto [place, bytes] : byPlace)
      program.saved_values.emplace_back(place, addSize(bytes));
  }

  void addEntry(plan::EntryOp op) {
    format::EntryT &entry = append(program.entries);
    entry.name = op.getFunction().str();
    for (auto [buffer, use] : plan::getBufferUses(op)) {
      bufferIndices[buffer] = entry.buffers.size();
      auto bytes = int64_t(buffer.getBytes());
      if (buffer.getSpace() != plan::Space::Tensor) {
        bool saved = buffer.getSpace() == plan::Space::Saved;
        entry.buffers.emplace_back(saved ? format::Space::Saved : format::Space::Workspace,
                                   buffer.getOffsetAttr().getInt(), bytes);
        continue;
      }
      StringRef name = buffer.getNameAttr();
      if (!tensorIndices.contains(name))
        refuse() << "a buffer in the tensor '" << name << "', which no entry point declares";
      uint32_t tensor = tensorIndices.lookup(name);
      entry.buffers.emplace_back(format::Space::Tensor, tensor, bytes);
      if (use.readFirst)
        entry.reads.push_back(tensor);
      if (use.written)
        entry.writes.push_back(tensor);
    }

    for (auto piece : op.getOps<plan::PieceOp>()) {
      auto whole = bufferIndices.find(piece.getBuffer().getDefiningOp());
      if (whole == bufferIndices.end())
        continue;
      entry.pieces.emplace_back(whole->second, groupIndices.at(piece.getRanks()), piece.getShift(),
                                piece.getStep());
      bufferIndices[piece] = entry.buffers.size();
      entry.buffers.emplace_back(format::Space::Piece, entry.pieces.size() - 1, piece.getBytes());
    }
    addCommands(op, entry);
  }

  void addCommands(plan::EntryOp op, format::EntryT &entry) {
    auto add = [&](StringRef label, int64_t stream, auto action) {
      format::CommandT &written = append(entry.commands);
      written.label = label.str();
      written.stream = stream;
      written.action.Set(std::move(action));
    };
    DenseMap<Value, uint32_t> events;
    for (Operation &command : *op.getBody()) {
      TypeSwitch<Operation *>(&command)
          .Case<plan::ZeroOp, plan::LaunchOp, plan::GemmOp, plan::AttentionOp,
                plan::AttentionGradOp, plan::CollectiveOp>(
              [&](auto typed) { add(typed.getLabel(), plan::getStream(typed), convert(typed)); })
          .Case([&](plan::SignalOp signal) {
            format::SignalT action;
            action.event = events.size();
            events[signal.getEvent()] = action.event;
            add("signal", signal.getStream(), action);
          })
          .Case([&](plan::WaitOp wait) {
            format::WaitT action;
            action.event = events.at(wait.getEvent());
            add("wait", wait.getStream(), action);
          });
    }
  }

  /// Null for an operand that was left out, as is getMatrix.
  std::unique_ptr<format::Address> getAddress(Value value) {
    if (!value)
      return nullptr;
    auto matrix = value.getDefiningOp<plan::MatrixOp>();
    int64_t offset = matrix ? matrix.getOffsetAttr().getInt() : 0;
    return std::make_unique<format::Address>(
        bufferIndices.at(plan::getMemory(value).getDefiningOp()),
        getPackedBytes(getPointee(value), offset));
  }

  std::unique_ptr<format::MatrixT> getMatrix(Value value, Value scale = {}) {
    if (!value)
      return nullptr;
    auto matrix = std::make_unique<format::MatrixT>();
    matrix->data = getAddress(value);
    matrix->type = convert(getPointee(value));
    matrix->pitch = value.getDefiningOp<plan::MatrixOp>().getPitchAttr().getInt();
    matrix->scale_inv = getAddress(scale);
    if (auto blocks = scale ? scale.getDefiningOp<plan::ScalesOp>() : nullptr) {
      matrix->scale_mode = format::ScaleMode(blocks.getMode());
      matrix->scale_offset = addSize(blocks.getPlace().getResult(0));
      if (blocks.getMode() == plan::ScaleMode::Vector128)
        matrix->scale_pitch = addSize(blocks.getPlace().getResult(1));
    }
    return matrix;
  }

  static Type getPointee(Value buffer) {
    return cast<kernel::BufferType>(buffer.getType()).getElementType();
  }

  template <class Call>
  void setScratch(Call &call, Value scratch) {
    call.scratch = getAddress(scratch);
    call.scratch_bytes = plan::getMemoryBytes(scratch) - call.scratch->offset();
  }

  uint32_t addKernel(kernel::KernelOp op) {
    auto [found, isNew] = kernelIndices.try_emplace(op, program.kernels.size());
    if (isNew) {
      const std::string &image = binaries.at(op.getSymName()).image;
      format::KernelT &kernel = append(program.kernels);
      kernel.name = op.getSymName().str();
      kernel.cubin.assign(image.begin(), image.end());
      kernel.threads = op.getThreads();
      kernel.shared_bytes = op.getSharedBytes();
      if (kernel::MainloopOp gemm = op.getMainloop(); gemm && !gemm.getMmaSync())
        kernel.persistent_cluster = gemm.getTiling().getCluster();
      else if (op.getPersistentCall())
        kernel.persistent_cluster = 1;
    }
    return found->second;
  }

  format::ZeroT convert(plan::ZeroOp op) {
    format::ZeroT zero;
    for (Value buffer : op.getBuffers())
      zero.buffers.push_back(getAddress(buffer)->buffer());
    return zero;
  }

  format::CollectiveT convert(plan::CollectiveOp op) {
    format::CollectiveT collective;
    collective.pattern = format::Pattern(op.getPattern());
    collective.group = groupIndices.at(op.getRanks());
    for (auto [index, source, target] : llvm::enumerate(op.getSources(), op.getTargets())) {
      format::TransferT &transfer = append(collective.transfers);
      transfer.source = getAddress(source);
      transfer.target = getAddress(target);
      transfer.type = convert(getPointee(source));
      transfer.bytes = op.getBytes()[index];
      transfer.shift = op.getShiftsAttr() ? op.getShiftsAttr()[index] : 0;
      transfer.row_bytes = op.getRowBytesAttr() ? op.getRowBytesAttr()[index] : 0;
    }
    if (!op.getCounts().empty()) {
      collective.sent_rows = getAddress(op.getCounts().front());
      collective.received_rows = getAddress(op.getCounts().back());
      collective.counts_per_rank = op.getCountsPerRank();
    }
    return collective;
  }

  format::LaunchT convert(plan::LaunchOp op) {
    format::LaunchT launch;
    kernel::KernelOp kernel = plan::getKernel(op, symbols);
    launch.kernel = addKernel(kernel);
    launch.spare_sms = plan::getSpareSms(op);
    launch.blocks = addSize(kernel.getCtas());
    for (Value operand : op->getOperands()) {
      if (isa<kernel::BufferType>(operand.getType()))
        launch.arguments.emplace_back(format::ArgumentKind::Pointer, *getAddress(operand));
      else
        launch.arguments.emplace_back(format::ArgumentKind::Record, format::Address());
    }
    if (BlockArgument marked = kernel.getRehearsalMark()) {
      format::Address start = launch.arguments[marked.getArgNumber()].address();
      launch.arguments.emplace_back(
          format::ArgumentKind::Pointer,
          format::Address(start.buffer(), start.offset() + (op.getRehearsal() ? 1 : 0)));
    }
    if (kernel::MainloopOp gemm = kernel.getMainloop(); gemm && !gemm.getMmaSync())
      for (unsigned operand : {0, 1})
        append(launch.tensor_maps) = getTensorMap(op, gemm, operand);
    for (auto call : kernel.getOps<kernel::DeviceCallOp>())
      for (auto [map, buffer] : llvm::zip(call.listTensorMaps(), call.getBuffers()))
        append(launch.tensor_maps) = getTensorMap(op, cast<BlockArgument>(buffer), map);
    return launch;
  }

  format::TensorMapT getTensorMap(plan::LaunchOp launch, BlockArgument buffer,
                                  kernel::TensorMapAttr source) {
    int64_t bytes = getElementBytes(getPointee(buffer));
    format::TensorMapT map;
    map.data = getAddress(launch->getOperand(buffer.getArgNumber()));
    *map.data = {map.data->buffer(), map.data->offset() + source.getOffset() * bytes};
    map.rows = addSize(source.getRows().getValue().getResult(0));
    map.row_bytes =
        addSize(getAffineConstantExpr(source.getColumns() * bytes, module.getContext()));
    map.pitch_bytes = source.getPitch() * bytes;
    map.box_rows = source.getBoxRows();
    map.sliding = source.getSliding();
    map.floats = getPointee(buffer).isF32();
    return map;
  }

  /// A box is the operand's part of a stage: all rows of a tile of `a`, and half of those of `b`.
  /// A transposed operand comes in squares.
  format::TensorMapT getTensorMap(plan::LaunchOp launch, kernel::MainloopOp gemm,
                                  unsigned operand) {
    auto argument = cast<BlockArgument>(gemm->getOperand(operand));
    int64_t bytes = getElementBytes(getPointee(argument));
    format::TensorMapT map;
    map.data = getAddress(launch->getOperand(argument.getArgNumber()));
    *map.data = {map.data->buffer(), map.data->offset() + gemm.getOffsets()[operand] * bytes};
    auto [rows, length] = gemm.getStoredShape(operand, dims);
    map.rows = addSize(rows);
    map.row_bytes = addSize(length * bytes);
    map.pitch_bytes = dims.getBound(gemm.getPitches().getResult(operand)) * bytes;
    map.box_rows = operand == 0 ? kernel::TilingAttr::kRows : gemm.getTiling().getColumns() / 2;
    if (gemm.isTransposed(operand)) {
      map.box_rows = kernel::TilingAttr::kStageKBytes / bytes;
      map.sliding = gemm.getGrouping() == kernel::Grouping::K;
    }
    if (operand == 1 && gemm.getGroupStrides()) {
      map.layers = gemm.getGroups();
      map.layer_pitch_bytes = gemm.getGroupStrides()->front() * bytes;
    }
    return map;
  }

  format::GemmT convert(plan::GemmOp op) {
    format::GemmT gemm;
    gemm.m = addSize(op.getSizes().getResult(0));
    gemm.n = addSize(op.getSizes().getResult(1));
    gemm.k = addSize(op.getSizes().getResult(2));
    gemm.a = getMatrix(op.getA(), op.getAScale());
    gemm.b = getMatrix(op.getB(), op.getBScale());
    gemm.result = getMatrix(op.getProduct());
    gemm.bias = getMatrix(op.getBias());
    gemm.a_transposed = op.getATransposed();
    gemm.b_transposed = op.getBTransposed();
    gemm.fast_accumulation = op.getFastAccumulation();
    gemm.alpha = getAddress(op.getAlpha());
    gemm.staging = getAddress(op.getStaging());
    gemm.algorithm = op.getAlgorithm().str();
    gemm.spare_sms = plan::getSpareSms(op);
    setScratch(gemm, op.getScratch());
    return gemm;
  }

  template <class Op>
  format::AttentionT convertAttention(Op op) {
    AttentionConfigAttr config = op.getConfig();
    format::AttentionT attention;
    attention.batch = addSize(op.getSizes().getResult(0));
    attention.query_length = addSize(op.getSizes().getResult(1));
    attention.key_length = addSize(op.getSizes().getResult(2));
    attention.heads = config.getHeads();
    attention.kv_heads = config.getKvHeads();
    attention.head_dim = op.getHeadDim();
    attention.value_dim = op.getValueDim();
    attention.scale = config.getScaleFor(op.getHeadDim());
    attention.window_left = config.getWindowLeft();
    attention.window_right = config.getRightReach();
    attention.bottom_right = config.getBottomRight();
    attention.dropout = config.getDropoutRate();
    attention.deterministic = op.getDeterministic();
    attention.query = getMatrix(op.getQuery());
    attention.key = getMatrix(op.getKey());
    attention.value = getMatrix(op.getValue());
    attention.output = getMatrix(op.getOutput());
    attention.log_sum_exp = getAddress(op.getLogSumExp());
    attention.query_lengths = getAddress(op.getQueryLengths());
    attention.key_lengths = getAddress(op.getKeyLengths());
    attention.seed = getAddress(op.getSeed());
    setScratch(attention, op.getScratch());
    for (auto launch : op.getGeneric().template getOps<plan::LaunchOp>())
      append(attention.generic) = convert(launch);
    return attention;
  }

  format::AttentionT convert(plan::AttentionOp op) { return convertAttention(op); }

  format::AttentionT convert(plan::AttentionGradOp op) {
    format::AttentionT attention = convertAttention(op);
    attention.output_grad = getMatrix(op.getGrad());
    attention.query_grad = getMatrix(op.getQueryGrad());
    attention.key_grad = getMatrix(op.getKeyGrad());
    attention.value_grad = getMatrix(op.getValueGrad());
    return attention;
  }

  ModuleOp module;
  const llvm::StringMap<KernelBinary> &binaries;
  SymbolTable symbols;
  ProgramDims dims;
  bool sound = true;
  DenseMap<AffineExpr, uint32_t> sizeIndices;
  llvm::StringMap<uint32_t> tensorIndices;
  DenseMap<Attribute, uint32_t> groupIndices;
  DenseMap<Operation *, uint32_t> kernelIndices;
  DenseMap<Operation *, uint32_t> bufferIndices;
};

} // namespace

FailureOr<std::string> writeArtifact(ModuleOp plan, const llvm::StringMap<KernelBinary> &binaries,
                                     const CompileOptions &options, StringRef ir) {
  ProgramWriter writer(plan, binaries);
  if (failed(writer.write()))
    return failure();
  writer.program.target = options.runOn.value_or(options.target);
  writer.program.require_native = options.requireNative;
  writer.program.ir = ir.str();

  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(format::Program::Pack(builder, &writer.program));
  try {
    ::te::runtime::validateProgram(
        *flatbuffers::GetRoot<format::Program>(builder.GetBufferPointer()));
  } catch (const ::te::runtime::Error &error) {
    return emitError(plan.getLoc(), "the runtime could not load this program: ") << error.what();
  }
  std::vector<uint8_t> bytes =
      format::sealArtifact({builder.GetBufferPointer(), builder.GetSize()});
  return std::string(bytes.begin(), bytes.end());
}

} // namespace mlir::te
