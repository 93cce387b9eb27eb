## Moves `lanes` entries of `lanes` neighbouring rows between row-major memory and a vector for each entry.
<% S, T = dtype.c_name(), dtype.c_name(lanes) %>\
INLINE void transpose_${dtype.label}(${T}* square)
{
${transpose}
}

static __attribute__((noinline)) void load_square_${dtype.label}(
    GLOBAL const ${S}* first, i64 width, i64 row, i64 rows, ${T}* square)
{
    #pragma unroll
    for (int l = 0; l < ${lanes}; l++)
        square[l] = vload${lanes}(0, first + (row + l < rows ? row + l : rows - 1) * width);
    transpose_${dtype.label}(square);
}

static __attribute__((noinline)) void store_square_${dtype.label}(
    GLOBAL ${S}* first, i64 width, i64 row, i64 rows, ${T}* square)
{
    transpose_${dtype.label}(square);
    for (int l = 0; l < ${lanes} && row + l < rows; l++)
        vstore${lanes}(square[l], 0, first + (row + l) * width);
}
