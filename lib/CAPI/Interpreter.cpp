#include "lib/CAPI/Interpreter.h"

#include "te/Driver/Compiler.h"
#include "te/Driver/Diagnostics.h"
#include "te/Interpreter/Ranks.h"
#include "te/Runner/Backend.h"
#include "te/Runner/DeviceLayout.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace mlir::te;
using namespace mlir::te::interpreter;
using llvm::Error;
namespace json = llvm::json;

namespace {

/// A buffer that an entry reads or writes: one of the caller's tensors, or a part of its arena.
struct Access {
  ProgramTensor tensor;
  /// The index of the caller's tensor, or of the saved buffer.
  size_t place;

  bool isSaved() const { return tensor.entryValue.role == Role::Saved; }
  TensorMap &getHome(Memory &memory) const { return isSaved() ? memory.saved : memory.tensors; }
  std::byte *locate(const te_run_args &args, ArrayRef<size_t> savedOffsets) const {
    return isSaved() ? static_cast<std::byte *>(args.saved) + savedOffsets[place]
                     : static_cast<std::byte *>(args.tensors[place]);
  }
};

struct Entry {
  func::FuncOp function;
  SmallVector<Access, 0> reads, writes;
};

/// Hands each gather to the caller.
class CallerGroups : public Communicator {
public:
  struct Link {
    int64_t rank;
    te_gather_callback gather;
    void *userData;
  };

  llvm::Expected<int64_t> getRank(RankGroupAttr group) override {
    if (!links.contains(group))
      return llvm::createStringError("the group '" + group.getName() + "' is not connected");
    return links.at(group).rank;
  }

  Error allGather(RankGroupAttr group, ArrayRef<std::byte> own,
                  MutableArrayRef<std::byte> all) override {
    const Link &link = links.at(group);
    if (link.gather(link.userData, own.data(), own.size(), all.data(), all.size()))
      return Error::success();
    return llvm::createStringError("a gather over the group '" + group.getName() + "' failed");
  }

  DenseMap<RankGroupAttr, Link> links;
};

class HostProgram {
public:
  Error open(llvm::MemoryBufferRef source, ArrayRef<StringRef> words, bool asIs);
  json::Value describe();
  Error connect(StringRef name, const CallerGroups::Link &link);
  Error run(size_t index, const te_run_args &args);
  Error getSavedBytes(ArrayRef<int64_t> given, size_t &bytes) const;

private:
  void addAccesses(const EntryValue &entryValue, SmallVectorImpl<Access> &accesses);
  json::Value describe(const ProgramTensor &tensor) const;
  Error readSizes(ArrayRef<int64_t> given, LiveSizes &sizes) const;
  /// Where each saved buffer starts in the arena, and then where the last one ends.
  SmallVector<size_t> packSaved(const LiveSizes &sizes) const;
  Error check(const Entry &entry, const te_run_args &args, const LiveSizes &sizes,
              ArrayRef<size_t> savedOffsets) const;

  std::unique_ptr<MLIRContext> context = createContext();
  OwningOpRef<ModuleOp> module;
  Shape dims;
  SmallVector<ProgramTensor> tensors, saved;
  SmallVector<Entry> entries;
  llvm::StringMap<size_t> places;
  size_t savedBytes = 0;
  CallerGroups groups;
};

Error HostProgram::open(llvm::MemoryBufferRef source, ArrayRef<StringRef> words, bool asIs) {
  llvm::Expected<CompileOptions> options = parseOptions(words);
  if (!options)
    return options.takeError();
  for (const OptionInfo &option : getOptionInfos())
    for (StringRef word : words)
      if (option.group == OptionGroup::CodeGeneration &&
          word.split('=').first.drop_front(2) == option.name)
        return llvm::createStringError("--" + option.name +
                                       " has no effect on the CPU, which generates no code");
  if (Error error = parseSource(*context, source, *options).moveInto(module))
    return error;
  if (Error error = asIs ? Error::success() : runTrainingPipeline(*module, *options))
    return error;
  if (DiagnosticCollector diagnostics(context.get()); failed(verifyInterpretable(*module)))
    return diagnostics.getError();

  dims = Shape(ProgramDims(*module).getDims());
  tensors = getProgramTensors(*module);
  for (auto [index, tensor] : llvm::enumerate(tensors))
    places[tensor.name] = index;
  for (auto function : module->getOps<func::FuncOp>()) {
    Entry &entry = entries.emplace_back(Entry{function});
    for (unsigned index : llvm::seq(function.getNumArguments()))
      addAccesses(getEntryArgument(function, index), entry.reads);
    for (unsigned index : llvm::seq(function.getNumResults()))
      addAccesses(getEntryResult(function, index), entry.writes);
  }
  return Error::success();
}

void HostProgram::addAccesses(const EntryValue &entryValue, SmallVectorImpl<Access> &accesses) {
  if (entryValue.role == Role::Record)
    return;
  for (auto [part, storage] : llvm::enumerate(getStorage(entryValue.type))) {
    ProgramTensor tensor{getPartName(entryValue, part), entryValue, unsigned(part), storage, 0};
    // Only saved values have no place yet.
    auto [place, isNew] = places.try_emplace(tensor.name, saved.size());
    if (isNew) {
      saved.push_back(tensor);
      savedBytes += storage.bytes;
    }
    accesses.push_back({std::move(tensor), place->second});
  }
}

json::Value HostProgram::describe(const ProgramTensor &tensor) const {
  json::Array shape, dimensions;
  for (Dim dim : tensor.storage.shape) {
    shape.push_back(dim.bound);
    dimensions.push_back(dim.isFixed() ? -1 : llvm::find(dims, dim) - dims.begin());
  }
  return json::Object{{"name", tensor.name},
                      {"role", stringifyRole(tensor.entryValue.role)},
                      {"type", getName(getDataType(tensor.storage.elementType))},
                      {"shape", std::move(shape)},
                      {"dimensions", std::move(dimensions)},
                      {"bytes", tensor.storage.bytes},
                      {"initial_value", tensor.initialValue}};
}

json::Value HostProgram::describe() {
  json::Array dimensions, described, functions, ranks;
  for (RankGroupAttr group : getRankGroups(*module))
    ranks.push_back(json::Array{group.getName(), group.getSize()});
  for (Dim dim : dims)
    dimensions.push_back(json::Array{dim.name.getValue(), dim.bound});
  for (const ProgramTensor &tensor : tensors)
    described.push_back(describe(tensor));
  auto listTensors = [](ArrayRef<Access> accesses) {
    json::Array indices;
    for (const Access &access : accesses)
      if (!access.isSaved())
        indices.push_back(access.place);
    return indices;
  };
  for (Entry &entry : entries)
    functions.push_back(json::Object{{"name", entry.function.getName()},
                                     {"reads", listTensors(entry.reads)},
                                     {"writes", listTensors(entry.writes)}});
  std::string ir;
  llvm::raw_string_ostream(ir) << *module;
  return json::Object{{"ir", std::move(ir)},
                      {"saved_bytes", savedBytes},
                      {"workspace_bytes", 0},
                      {"dimensions", std::move(dimensions)},
                      {"tensors", std::move(described)},
                      {"entries", std::move(functions)},
                      {"groups", std::move(ranks)}};
}

Error HostProgram::connect(StringRef name, const CallerGroups::Link &link) {
  for (RankGroupAttr group : getRankGroups(*module)) {
    if (group.getName() != name)
      continue;
    if (link.rank < 0 || link.rank >= group.getSize())
      return llvm::createStringError("the group '" + name + "' has " + Twine(group.getSize()) +
                                     " ranks, so there is no rank " + Twine(link.rank));
    groups.links[group] = link;
    return Error::success();
  }
  return llvm::createStringError("the program has no group '" + name + "'");
}

Error HostProgram::readSizes(ArrayRef<int64_t> given, LiveSizes &sizes) const {
  if (given.size() != dims.size())
    return llvm::createStringError("the program has " + Twine(dims.size()) + " dimensions");
  for (auto [dim, size] : llvm::zip_equal(dims, given)) {
    if (size < 0 || size > dim.bound)
      return llvm::createStringError("dimension '" + dim.name.getValue() + "' is " + Twine(size) +
                                     ", but the program was compiled for 0 to " + Twine(dim.bound));
    sizes[dim.name] = size;
  }
  return Error::success();
}

SmallVector<size_t> HostProgram::packSaved(const LiveSizes &sizes) const {
  SmallVector<size_t> offsets = {0};
  for (const ProgramTensor &tensor : saved)
    offsets.push_back(offsets.back() + runner::getStoredBytes(tensor, sizes));
  return offsets;
}

Error HostProgram::getSavedBytes(ArrayRef<int64_t> given, size_t &bytes) const {
  LiveSizes sizes;
  if (Error error = readSizes(given, sizes))
    return error;
  bytes = packSaved(sizes).back();
  return Error::success();
}

Error HostProgram::check(const Entry &entry, const te_run_args &args, const LiveSizes &sizes,
                         ArrayRef<size_t> savedOffsets) const {
  if (args.num_tensors != tensors.size())
    return llvm::createStringError("the program has " + Twine(tensors.size()) + " tensors");
  size_t needed = savedOffsets.back();
  for (const Access &access : llvm::concat<const Access>(entry.reads, entry.writes)) {
    if (access.isSaved() && (args.saved ? args.saved_bytes : 0) < needed)
      return llvm::createStringError("the saved arena needs " + Twine(needed) + " bytes");
    if (!access.locate(args, savedOffsets) && runner::getStoredBytes(access.tensor, sizes) > 0)
      return llvm::createStringError("tensor '" + access.tensor.name + "' is NULL");
  }
  return Error::success();
}

Error HostProgram::run(size_t index, const te_run_args &args) {
  if (index >= entries.size())
    return llvm::createStringError("there is no entry " + Twine(index));
  const Entry &entry = entries[index];
  LiveSizes sizes;
  if (Error error = readSizes({args.sizes, args.num_sizes}, sizes))
    return error;
  SmallVector<size_t> savedOffsets = packSaved(sizes);
  if (Error error = check(entry, args, sizes, savedOffsets))
    return error;

  Memory memory;
  for (const Access &read : entry.reads) {
    const ArrayRef<std::byte> stored(read.locate(args, savedOffsets),
                                     runner::getStoredBytes(read.tensor, sizes));
    read.getHome(memory).try_emplace(read.tensor.name, runner::load(read.tensor, sizes, stored));
  }
  if (Error error =
          interpret(entry.function, sizes, (args.flags & TE_RUN_RECORD) != 0, memory, groups))
    return error;
  for (const Access &write : entry.writes)
    llvm::copy(runner::store(write.tensor, sizes, write.getHome(memory).at(write.tensor.name)),
               write.locate(args, savedOffsets));
  return Error::success();
}

} // namespace

struct te_interpreter {
  bool succeeded(Error outcome) {
    error = outcome ? std::optional(llvm::toString(std::move(outcome))) : std::nullopt;
    return !error;
  }

  HostProgram program;
  std::string description;
  std::optional<std::string> error;
};

te_interpreter *te_interpreter_open(const char *source, const char *name,
                                    const char *const *options, size_t num_options, bool as_is) {
  auto opened = std::make_unique<te_interpreter>();
  const SmallVector<StringRef> words(options, options + num_options);
  if (opened->succeeded(opened->program.open({source, name}, words, as_is)))
    llvm::raw_string_ostream(opened->description) << opened->program.describe();
  return opened.release();
}

void te_interpreter_destroy(te_interpreter *interpreter) { delete interpreter; }

const char *te_interpreter_error(const te_interpreter *interpreter) {
  return interpreter->error ? interpreter->error->c_str() : nullptr;
}

const char *te_interpreter_describe(const te_interpreter *interpreter) {
  return interpreter->description.c_str();
}

bool te_interpreter_connect(te_interpreter *interpreter, const char *group, int64_t rank,
                            te_gather_callback gather, void *user_data) {
  return interpreter->succeeded(interpreter->program.connect(group, {rank, gather, user_data}));
}

bool te_interpreter_saved_bytes(te_interpreter *interpreter, const int64_t *sizes, size_t num_sizes,
                                size_t *bytes) {
  return interpreter->succeeded(interpreter->program.getSavedBytes({sizes, num_sizes}, *bytes));
}

bool te_interpreter_run(te_interpreter *interpreter, size_t entry, const te_run_args *args) {
  return interpreter->succeeded(interpreter->program.run(entry, *args));
}
