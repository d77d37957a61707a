// Builds the replies of the native RPCs that list and describe ops, containers and resources. The
// functions that take a ResourceAdmin may block.
#pragma once

#include "absl/status/status.h"
#include "server/native/resource_admin.h"
#include "tensoryard/v1/ops.pb.h"
#include "tensoryard/v1/resources.pb.h"

namespace tensoryard {

void ListOps(v1::ListOpsResponse& response);

absl::Status ListContainers(ResourceAdmin& admin, const Access& access,
                            const v1::ListContainersRequest& request,
                            v1::ListContainersResponse& response);

absl::Status ListResources(ResourceAdmin& admin, const Access& access,
                           const v1::ListResourcesRequest& request, int64_t max_message_bytes,
                           v1::ListResourcesResponse& response);

absl::Status DescribeResource(ResourceAdmin& admin, const Access& access,
                              const v1::DescribeResourceRequest& request,
                              v1::DescribeResourceResponse& response);

}  // namespace tensoryard
