workspace(name = "tensoryard")

load("//bazel:arrow.bzl", "arrow_wheel")
load("//bazel:system_libraries.bzl", "system_libraries")

# Bazel 4 would download these three. The stand-ins keep the build offline.
[
    local_repository(
        name = name,
        path = "bazel/shims/" + name,
    )
    for name in [
        "remote_coverage_tools",
        "rules_cc",
        "rules_java",
    ]
]

arrow_wheel(
    name = "arrow",
    version = "27.0.0",
)

# Each entry becomes @system//:NAME. tools/packages/ lists the Debian packages.
system_libraries(
    name = "system",
    plain = [
        "farmhash",
        "leveldb",
    ],
    pkg_config = {
        "abseil": [
            "absl_btree",
            "absl_cleanup",
            "absl_flat_hash_map",
            "absl_random_random",
            "absl_statusor",
            "absl_str_format",
            "absl_time",
        ],
        "cli11": ["CLI11"],
        "eigen": ["eigen3"],
        "gnutls": ["gnutls"],
        "grpc": ["grpc++"],
        "gtest": [
            "gmock",
            "gtest_main",
        ],
        "highway": [
            "libhwy",
            "libhwy-contrib",
        ],
        "hiredis": ["hiredis"],
        "isal": ["libisal"],
        "json": ["nlohmann_json"],
        "microhttpd": ["libmicrohttpd"],
        "nghttp2": ["libnghttp2"],
        "openssl": ["openssl"],
        "prometheus": ["prometheus-cpp-core"],
        "protobuf": ["protobuf"],
        "re2": ["re2"],
        "rocksdb": ["rocksdb"],
        "spdlog": ["spdlog"],
        "xxhash": ["libxxhash"],
        "zip": ["libzip"],
        "zlib": ["zlib"],
    },
)
