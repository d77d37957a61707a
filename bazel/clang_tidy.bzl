"""Runs clang-tidy as one cached action per hand-written C++ file."""

def _flags(context):
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Wthread-safety", "-Wno-missing-field-initializers"]
    flags += ["-D" + define for define in context.defines.to_list()]
    flags += ["-iquote" + folder for folder in context.quote_includes.to_list()]
    flags += ["-isystem" + folder for folder in context.system_includes.to_list()]
    return flags

def _impl(target, ctx):
    if CcInfo not in target:
        return []
    context = target[CcInfo].compilation_context
    sources = getattr(ctx.rule.files, "srcs", [])
    stamps = []
    for source in sources:
        if not source.is_source or source.extension != "cc":
            continue
        stamp = ctx.actions.declare_file("%s.%s.tidy" % (target.label.name, source.basename))
        ctx.actions.run_shell(
            inputs = depset(sources + [ctx.file._config], transitive = [context.headers]),
            outputs = [stamp],
            arguments = [stamp.path, source.path, "--"] + _flags(context),
            command = 'stamp=$1; shift; clang-tidy --quiet "$@" >"$stamp" 2>&1 || { cat "$stamp"; exit 1; }',
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.short_path,
            use_default_shell_env = True,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _impl,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
