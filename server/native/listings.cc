#include "server/native/listings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/text.h"
#include "kernels/op_def.h"
#include "resources/names.h"
#include "wire/conversion.h"

namespace tensoryard {
namespace {

size_t PageSize(uint32_t asked) {
  constexpr uint32_t kLargest = 1000;
  return asked == 0 ? kLargest : std::min(asked, kLargest);
}

// A page token joins the last entry's container, name and kind. None can contain this separator.
constexpr char kTokenSeparator[] = "\n";

void DescribeArg(const ArgDef& arg, v1::ArgDef& proto) {
  proto.set_name(arg.name);
  proto.set_type(std::string(ValueTypeName(arg.type)));
  proto.set_kind(arg.kind);
  proto.set_optional(arg.optional);
  proto.set_dtype_group(arg.dtype_group);
  proto.set_split(static_cast<v1::ArgDef::Split>(arg.split));
  if (arg.dtype) proto.set_dtype(static_cast<v1::DataType>(*arg.dtype));
}

}  // namespace

void ListOps(v1::ListOpsResponse& response) {
  for (const OpDef* def : AllOps()) {
    v1::OpDef& proto = *response.add_ops();
    proto.set_name(def->name);
    proto.mutable_aliases()->Assign(def->aliases.begin(), def->aliases.end());
    proto.set_doc(def->doc);
    proto.set_writes(def->writes);
    proto.set_uses_scope(def->uses_scope);
    proto.set_waits(def->waits);
    proto.set_stateless(def->is_stateless);
    proto.set_pooled_by(def->pooled_by);
    for (const AttrDef& attr : def->attrs) {
      v1::AttrDef& attr_proto = *proto.add_attrs();
      attr_proto.set_name(attr.name);
      attr_proto.set_type(std::string(AttrTypeName(attr.type)));
      attr_proto.set_optional(attr.optional);
      if (attr.default_value) ToProto(*attr.default_value, *attr_proto.mutable_default_value());
    }
    for (const ArgDef& input : def->inputs) DescribeArg(input, *proto.add_inputs());
    for (const ArgDef& output : def->outputs) DescribeArg(output, *proto.add_outputs());
  }
}

absl::Status ListContainers(ResourceAdmin& admin, const Access& access,
                            const v1::ListContainersRequest& request,
                            v1::ListContainersResponse& response) {
  const size_t page_size = PageSize(request.page_size());
  if (!request.page_token().empty() && !CheckContainerName(request.page_token()).ok()) {
    return Invalid("page_token must come from ListContainers, got %s", Quote(request.page_token()));
  }
  TY_ASSIGN_OR_RETURN(const auto infos,
                      admin.ListContainers(access, request.page_token(), page_size + 1));
  for (const ContainerInfo& info : infos) {
    if (static_cast<size_t>(response.containers_size()) == page_size) {
      response.set_next_page_token(response.containers().rbegin()->name());
      break;
    }
    ToProto(info, *response.add_containers());
  }
  return absl::OkStatus();
}

absl::Status ListResources(ResourceAdmin& admin, const Access& access,
                           const v1::ListResourcesRequest& request, int64_t max_message_bytes,
                           v1::ListResourcesResponse& response) {
  if (!request.container().empty()) {
    TY_RETURN_IF_ERROR(CheckContainerName(request.container()));
    TY_RETURN_IF_ERROR(access.Check(Right::kRead, request.container()));
  }
  Handle after;
  if (const std::string& token = request.page_token(); !token.empty()) {
    const std::vector<std::string> parts =
        absl::StrSplit(token, absl::MaxSplits(kTokenSeparator, 3));
    if (parts.size() != 3) {
      return Invalid("page_token must come from ListResources, got %s", Quote(token));
    }
    after = {parts[0], parts[1], parts[2]};
  }
  const size_t page_size = PageSize(request.page_size());
  int64_t room = max_message_bytes / 2;
  TY_ASSIGN_OR_RETURN(const auto infos,
                      admin.ListResources(access, request.container(), after, page_size + 1));
  for (const ResourceInfo& info : infos) {
    if (static_cast<size_t>(response.resources_size()) == page_size || room < 0) {
      const v1::ResourceRef& last = response.resources().rbegin()->resource();
      response.set_next_page_token(absl::StrCat(last.container(), kTokenSeparator, last.name(),
                                                kTokenSeparator, last.kind()));
      break;
    }
    v1::ResourceInfo& proto = *response.add_resources();
    ToProto(info, proto);
    room -= static_cast<int64_t>(proto.ByteSizeLong());
  }
  return absl::OkStatus();
}

absl::Status DescribeResource(ResourceAdmin& admin, const Access& access,
                              const v1::DescribeResourceRequest& request,
                              v1::DescribeResourceResponse& response) {
  TY_RETURN_IF_ERROR(access.Check(Right::kRead, request.resource().container()));
  TY_ASSIGN_OR_RETURN(const ResourceInfo info, admin.Describe(FromProto(request.resource())));
  ToProto(info, *response.mutable_info());
  return absl::OkStatus();
}

}  // namespace tensoryard
