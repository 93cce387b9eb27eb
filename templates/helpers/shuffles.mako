## The shuffles of codegen/shuffles.py. Given single lanes, clang makes three times as many instructions.
<%
    # Each pattern picks from the lanes of a, and then of b. These repeat in every set of four lanes,
    in_fours = {"ZIP_LOW": (0, 4, 1, 5), "ZIP_HIGH": (2, 6, 3, 7), "ZIP_EVEN": (0, 4, 2, 6), "ZIP_ODD": (1, 5, 3, 7), "PAIRS_LOW": (0, 1, 4, 5), "PAIRS_HIGH": (2, 3, 6, 7)}
    patterns = {name: [pick // 4 * lanes + first + pick % 4 for first in range(0, lanes, 4) for pick in picks] for name, picks in in_fours.items()}
    # and these take every other block of two or four.
    for size in (2, 4):
        for parity, name in enumerate(("EVEN", "ODD")):
            patterns[f"{name}_{size}S"] = [lane for lane in range(2 * lanes) if lane // size % 2 == parity]
%>\
#ifdef __clang__
% for name, picks in patterns.items():
#define ${name}(kind, a, b) __builtin_shufflevector(a, b, ${", ".join(map(str, picks))})
% endfor
#else
% for name, picks in patterns.items():
#define ${name}(kind, a, b) (kind)(${", ".join("%s.s%x" % ("ab"[pick // lanes], pick % lanes) for pick in picks)})
% endfor
#endif
