"""Apache Arrow's C++ libraries, which Debian 12 lacks, from the Arrow project's pyarrow wheel."""

_BUILD = """
package(default_visibility = ["//visibility:public"])

filegroup(name = "libraries", srcs = {libraries})

filegroup(name = "shipped", srcs = [":libraries", "LICENSE.txt", "NOTICE.txt"])

cc_library(
    name = "arrow",
    # libparquet exports a copy of OpenSSL. The system's comes first, so that gRPC keeps using that.
    srcs = ["libssl.so.3", "libcrypto.so.3", ":libraries"],
    hdrs = glob(["pyarrow/include/**/*.h"]),
    includes = ["pyarrow/include"],
    linkstatic = True,
    linkopts = ["-Wl,-rpath,$$ORIGIN/../lib/tensoryard"],
)
"""

def _run(ctx, command):
    result = ctx.execute(command)
    if result.return_code != 0:
        fail("%s failed:\n%s" % (" ".join(command), result.stderr))
    return result.stdout.strip()

def _impl(ctx):
    version = ctx.attr.version
    _run(ctx, ["/usr/bin/python3", "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest=wheel", "pyarrow==" + version])
    ctx.symlink(ctx.path("wheel").readdir()[0], "wheel.zip")
    ctx.extract("wheel.zip")
    for name in ["LICENSE.txt", "NOTICE.txt"]:
        ctx.symlink("pyarrow-%s.dist-info/licenses/%s" % (version, name), name)
    openssl = _run(ctx, ["pkg-config", "--variable=libdir", "openssl"])
    for name in ["libssl.so.3", "libcrypto.so.3"]:
        ctx.symlink(openssl + "/" + name, name)
    major, minor = version.split(".")[:2]
    libraries = ["pyarrow/lib%s.so.%d" % (name, 100 * int(major) + int(minor)) for name in ["parquet", "arrow"]]
    ctx.file("BUILD.bazel", _BUILD.format(libraries = libraries))

arrow_wheel = repository_rule(implementation = _impl, attrs = {"version": attr.string()})
