"""Runs clang-tidy on the hand-written C++ files, as cached actions."""

# Most of the time goes to the system's headers, so a target's files are checked as one. If that
# fails, checking them one by one gives messages that name the real files.
_CHECK = """
stamp=$1 sources=($2)
shift 2
tidy() { clang-tidy-22 --quiet --config-file=.clang-tidy "$@"; }
cat "${sources[@]}" >"$stamp.cc"
tidy "$stamp.cc" -- "$@" >"$stamp" 2>&1 && exit
tidy "${sources[@]}" -- "$@" && cat "$stamp"
exit 1
"""

def _flags(context):
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Wthread-safety", "-Wno-missing-field-initializers"]
    flags.append("-Wno-deprecated-declarations")  # The standard library's own algorithms raise it.
    flags += ["-D" + define for define in context.defines.to_list()]
    flags += ["-iquote" + folder for folder in context.quote_includes.to_list()]
    flags += ["-isystem" + folder for folder in context.system_includes.to_list()]
    return flags

def _impl(target, ctx):
    if CcInfo not in target:
        return []
    context = target[CcInfo].compilation_context
    sources = getattr(ctx.rule.files, "srcs", [])
    own = [source.path for source in sources if source.is_source and source.extension == "cc"]
    if not own:
        return []
    stamp = ctx.actions.declare_file(target.label.name + ".tidy")
    ctx.actions.run_shell(
        inputs = depset(sources + [ctx.file._config], transitive = [context.headers]),
        outputs = [stamp],
        arguments = [stamp.path, " ".join(own)] + _flags(context),
        command = _CHECK,
        mnemonic = "ClangTidy",
        progress_message = "Linting %s" % target.label,
        use_default_shell_env = True,
    )
    return [OutputGroupInfo(clang_tidy = depset([stamp]))]

clang_tidy = aspect(
    implementation = _impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
