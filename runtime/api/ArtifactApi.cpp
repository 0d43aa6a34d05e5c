#include "runtime/api/Handles.h"
#include "runtime/core/SavedLayout.h"

using namespace te;
using namespace te::runtime;

static_assert(int{TE_BOOL} == static_cast<int>(format::DataType::MAX) &&
                  int{TE_ROLE_STATISTIC} == static_cast<int>(format::Role::MAX),
              "the C enumerations mirror those of the schema");

namespace {

template <typename Info>
const Info *getOrNull(const te_artifact *artifact, std::vector<Info> te_artifact::*list,
                      size_t index) {
  return artifact && index < (artifact->*list).size() ? &(artifact->*list)[index] : nullptr;
}

template <typename Info>
size_t findByName(const std::vector<Info> &list, std::string_view name, const char *kind) {
  std::string known;
  for (size_t index = 0; index < list.size(); ++index) {
    if (list[index].name == name)
      return index;
    known += join(index == 0 ? "" : ", ", list[index].name);
  }
  fail(TE_INVALID_ARGUMENT, "there is no ", kind, " '", name, "'; the artifact has: ", known);
}

size_t countWork(const format::Entry &entry) {
  size_t count = 0;
  for (const format::Command *command : *entry.commands())
    count += format::isEvent(*command) ? 0 : 1;
  return count;
}

} // namespace

te_artifact::te_artifact(std::shared_ptr<const Artifact> source) : artifact(std::move(source)) {
  const format::Program &program = artifact->getProgram();
  const Sizes bounds(program);
  for (const format::Dimension *dimension : *program.dimensions())
    dimensions.push_back({dimension->name()->c_str(), dimension->bound()});
  for (const format::Tensor *tensor : *program.tensors()) {
    std::vector<int64_t> shape, sources;
    for (uint32_t axis : *tensor->shape()) {
      const format::Size &size = *program.sizes()->Get(axis);
      shape.push_back(bounds[axis]);
      sources.push_back(size.op() == format::SizeOp::Dimension ? size.lhs() : -1);
    }
    tensors.push_back({.name = tensor->name()->c_str(),
                       .role = static_cast<te_role>(tensor->role()),
                       .type = static_cast<te_data_type>(tensor->type()),
                       .rank = tensor->shape()->size(),
                       .shape = axes.emplace_back(std::move(shape)).data(),
                       .dimensions = axes.emplace_back(std::move(sources)).data(),
                       .row_pitch = tensor->row_pitch(),
                       .bytes = static_cast<size_t>(bounds[tensor->bytes()]),
                       .initial_value = tensor->initial_value()});
  }
  for (const format::Entry *entry : *program.entries())
    entries.push_back({.name = entry->name()->c_str(),
                       .num_reads = entry->reads()->size(),
                       .reads = entry->reads()->data(),
                       .num_writes = entry->writes()->size(),
                       .writes = entry->writes()->data(),
                       .num_commands = countWork(*entry)});
  for (uint32_t index = 0; index < format::getSize(program.groups()); ++index) {
    const format::Group &group = *program.groups()->Get(index);
    groups.push_back({group.name()->c_str(), static_cast<int32_t>(group.ranks()),
                      static_cast<int32_t>(group.spare_sms())});
  }
  info = {.target = program.target()->c_str(),
          .ir = program.ir()->c_str(),
          .num_dimensions = dimensions.size(),
          .num_tensors = tensors.size(),
          .num_entries = entries.size(),
          .saved_bytes = static_cast<size_t>(program.saved_bytes()),
          .workspace_bytes = static_cast<size_t>(program.workspace_bytes()),
          .num_groups = groups.size()};
}

te_status *te_artifact_open_file(const char *path, te_artifact **artifact) {
  return toStatus([&] {
    require(artifact, "artifact") = nullptr;
    *artifact = new te_artifact(Artifact::fromFile(&require(path, "path")));
  });
}

te_status *te_artifact_open_bytes(const void *bytes, size_t size, te_artifact **artifact) {
  return toStatus([&] {
    require(artifact, "artifact") = nullptr;
    *artifact = new te_artifact(
        Artifact::fromBytes(requireList(static_cast<const uint8_t *>(bytes), size, "bytes")));
  });
}

void te_artifact_destroy(te_artifact *artifact) { delete artifact; }

const te_artifact_info *te_artifact_describe(const te_artifact *artifact) {
  return artifact ? &artifact->info : nullptr;
}

const te_dimension_info *te_artifact_dimension(const te_artifact *artifact, size_t index) {
  return getOrNull(artifact, &te_artifact::dimensions, index);
}

const te_tensor_info *te_artifact_tensor(const te_artifact *artifact, size_t index) {
  return getOrNull(artifact, &te_artifact::tensors, index);
}

const te_entry_info *te_artifact_entry(const te_artifact *artifact, size_t index) {
  return getOrNull(artifact, &te_artifact::entries, index);
}

const te_group_info *te_artifact_group(const te_artifact *artifact, size_t index) {
  return getOrNull(artifact, &te_artifact::groups, index);
}

te_status *te_artifact_find_tensor(const te_artifact *artifact, const char *name, size_t *index) {
  return toStatus([&] {
    require(index, "index") =
        findByName(require(artifact, "artifact").tensors, &require(name, "name"), "tensor");
  });
}

te_status *te_artifact_find_entry(const te_artifact *artifact, const char *name, size_t *index) {
  return toStatus([&] {
    require(index, "index") =
        findByName(require(artifact, "artifact").entries, &require(name, "name"), "entry");
  });
}

te_status *te_artifact_tensor_bytes(const te_artifact *artifact, size_t index, const int64_t *sizes,
                                    size_t num_sizes, size_t *bytes) {
  return toStatus([&] {
    const format::Program &program = require(artifact, "artifact").artifact->getProgram();
    if (index >= program.tensors()->size())
      fail(TE_INVALID_ARGUMENT, "there is no tensor ", index, " in a program with ",
           program.tensors()->size());
    Sizes live(program);
    live.assign(requireList(sizes, num_sizes, "sizes"));
    require(bytes, "bytes") = live[program.tensors()->Get(index)->bytes()];
  });
}

te_status *te_artifact_saved_bytes(const te_artifact *artifact, const int64_t *sizes,
                                   size_t num_sizes, size_t *bytes) {
  return toStatus([&] {
    const format::Program &program = require(artifact, "artifact").artifact->getProgram();
    Sizes live(program);
    live.assign(requireList(sizes, num_sizes, "sizes"));
    require(bytes, "bytes") = SavedLayout(program, live).getBytes();
  });
}
