## The shuffles of `load_fours` in codegen/shuffles.py. Given single lanes, clang makes three times as many instructions.
% for name, picks in (("ZIP_LOW", (0, 4, 1, 5)), ("ZIP_HIGH", (2, 6, 3, 7)), ("PAIRS_LOW", (0, 1, 4, 5)), ("PAIRS_HIGH", (2, 3, 6, 7))):
<% chosen = [(pick // 4, first + pick % 4) for first in range(0, lanes, 4) for pick in picks] %>\
#ifdef __clang__
#define ${name}(kind, a, b) __builtin_shufflevector(a, b, ${", ".join(str(side * lanes + lane) for side, lane in chosen)})
#else
#define ${name}(kind, a, b) (kind)(${", ".join("%s.s%x" % ("ab"[side], lane) for side, lane in chosen)})
#endif
% endfor
