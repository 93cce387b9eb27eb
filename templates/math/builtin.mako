## A math function on a GPU: the language's own, under our name.
<%
    arguments = {"fma": "abc", "atan2": "yx", "fmod": "xy", "copysign": "xy", "pow": "xy"}.get(function, "x")
    suffix = "" if wide else dialect.float32_suffix
%>\
${inline} ${T} ${function}_${T}(${", ".join(f"{T} {argument}" for argument in arguments)})
{
    return ${function}${suffix}(${", ".join(arguments)});
}
