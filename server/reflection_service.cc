#include "server/reflection_service.h"

#include <google/protobuf/descriptor.pb.h>

#include "grpc/reflection/v1alpha/reflection.pb.h"
#include "server/rpc/stream.h"
#include "wire/framing.h"

namespace tensoryard {
namespace {

namespace reflection = grpc::reflection::v1;
using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;

constexpr std::array kReflectionNames = {"grpc.reflection.v1.ServerReflection",
                                         "grpc.reflection.v1alpha.ServerReflection"};
// Reflection has its own limit, so that callers without a token cannot use up --max-streams.
constexpr int kMaxReflectionStreams = 256;
// A request names one symbol, and its response repeats the request.
constexpr size_t kMaxReflectionRequestBytes = 4096;

void AddWithImports(const FileDescriptor& file, std::set<const FileDescriptor*>& added,
                    reflection::FileDescriptorResponse& response) {
  if (!added.insert(&file).second) return;
  google::protobuf::FileDescriptorProto proto;
  file.CopyTo(&proto);
  response.add_file_descriptor_proto(proto.SerializeAsString());
  for (int i = 0; i < file.dependency_count(); ++i)
    AddWithImports(*file.dependency(i), added, response);
}

// Answers one request. Extension lookups find nothing, since the daemon's protos have no
// extensions.
reflection::ServerReflectionResponse Answer(const reflection::ServerReflectionRequest& request,
                                            const std::vector<std::string>& services) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  reflection::ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  const FileDescriptor* file =
      request.has_file_by_filename()
          ? pool.FindFileByName(request.file_by_filename())
          : pool.FindFileContainingSymbol(request.file_containing_symbol());
  if (std::set<const FileDescriptor*> added; file != nullptr) {
    AddWithImports(*file, added, *response.mutable_file_descriptor_response());
  } else if (request.has_list_services()) {
    for (const std::string& name : services)
      response.mutable_list_services_response()->add_service()->set_name(name);
  } else if (const std::string& type = request.all_extension_numbers_of_type();
             pool.FindMessageTypeByName(type) != nullptr) {
    response.mutable_all_extension_numbers_response()->set_base_type_name(type);
  } else {
    response.mutable_error_response()->set_error_code(grpc::NOT_FOUND);
    response.mutable_error_response()->set_error_message("there is no such file or symbol");
  }
  return response;
}

class Reflection final : public Service {
 public:
  Reflection(const char* name, std::vector<std::string> services, OpenCalls& calls,
             MemoryBudget& budget)
      : Service(name, {nullptr, calls, budget}), services_(std::move(services)) {
    AddStream("ServerReflectionInfo", [this](auto&, const AccessPtr&) -> ByteStream* {
      if (stream_count_ < kMaxReflectionStreams) return new Stream(*this);
      return new RefusedStream(Error(absl::StatusCode::kResourceExhausted,
                                     "at most %d clients may use reflection at once",
                                     kMaxReflectionStreams));
    });
  }

 private:
  // Reads a request, and writes its response, in turns.
  class Stream final : public ByteStream {
   public:
    explicit Stream(Reflection& service) : service_(service) {
      ++service_.stream_count_;
      StartRead(&bytes_);
    }

   private:
    void OnReadDone(bool ok) override {
      if (!ok) return Finish(grpc::Status::OK);
      reflection::ServerReflectionRequest request;
      const absl::Status status = bytes_.Length() <= kMaxReflectionRequestBytes
                                      ? ParseWeighed(bytes_, {}, request).status()
                                      : Invalid("the request is too long");
      if (!status.ok()) return Finish(ToGrpc(status));
      EncodeFrame(Answer(request, service_.services_), {}, bytes_);
      StartWrite(&bytes_);
    }

    void OnWriteDone(bool ok) override {
      bytes_.Clear();
      ok ? StartRead(&bytes_) : Finish(grpc::Status::CANCELLED);
    }

    void OnDone() override {
      --service_.stream_count_;
      delete this;
    }

    Reflection& service_;
    grpc::ByteBuffer bytes_;
  };

  const std::vector<std::string> services_;
  std::atomic<int> stream_count_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Service>> MakeReflectionServices(std::vector<std::string> names,
                                                             OpenCalls& calls,
                                                             MemoryBudget& budget) {
  names.insert(names.end(), kReflectionNames.begin(), kReflectionNames.end());
  std::vector<std::unique_ptr<Service>> services;
  services.reserve(kReflectionNames.size());
  for (const char* name : kReflectionNames)
    services.push_back(std::make_unique<Reflection>(name, names, calls, budget));
  return services;
}

}  // namespace tensoryard
