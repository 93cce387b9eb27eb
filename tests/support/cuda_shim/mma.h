// mma.sync.aligned.m16n8k8 for tf32 and m16n8k16 for f16 and bf16, .row.col, with sums in f32.
//
// The layouts are those of "Matrix Fragments for mma.m16n8k8" and "... for mma.m16n8k16 with floating point type" in
// the PTX ISA. It leaves the order and the rounding of a sum open, so this is harsh: products are exact, and after every
// four, they and the sum so far are truncated to the last bit of the largest, added, and truncated again.
#include <math.h>

#include "fragments.h"

enum { WARP = 32, BLOCK = 4 };
enum Matrix { A, B, C };
struct Place { int row, column; };

static inline Place place_of(Matrix matrix, Type type, int lane, int i)
{
    const int group = lane >> 2, member = lane % 4;
    if (matrix == C) return {i < 2 ? group : group + 8, member * 2 + (i & 1)};
    if (type == TF32 && matrix == A) return {i == 0 || i == 2 ? group : group + 8, i < 2 ? member : member + 4};
    if (type == TF32) return {i == 0 ? member : member + 4, group};
    if (matrix == B) return {member * 2 + (i & 1) + (i < 2 ? 0 : 8), group};
    return {i < 2 || (4 <= i && i < 6) ? group : group + 8, member * 2 + (i & 1) + (i < 4 ? 0 : 8)};
}

static inline double element(Type type, const unsigned* registers, int i)
{
    if (type == TF32) return __builtin_bit_cast(float, registers[i] & 0xffffe000);
    const unsigned bits = registers[i / 2] >> 16 * (i % 2) & 0xffff, exponent = bits >> 10 & 31, fraction = bits & 1023;
    if (type == BF16) return __builtin_bit_cast(float, bits << 16);
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
        : exponent ? ldexp(1024 + fraction, (int)exponent - 25) : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

static inline double leading(double value, int bits)
{
    return __builtin_bit_cast(double, __builtin_bit_cast(long long, value) & -(1LL << (53 - bits)));
}

static inline float truncated_sum(const double (&terms)[BLOCK + 1])
{
    double largest = 0, exact = 0;
    for (double term : terms) largest = fabs(term) > largest ? fabs(term) : largest, exact += term;
    if (!isfinite(exact) || !largest) return exact;
    const double unit = leading(largest, 1) * 0x1p-23, per_unit = 1 / unit;
    long long units = 0;
    for (double term : terms) units += (long long)(term * per_unit);
    return leading(units * unit, 24);
}

static void multiply(Fragments* const* lanes)
{
    const Type type = lanes[0]->type;
    const int inner = type == TF32 ? 8 : 16;
    double a[16][16], b[16][8];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < inner / 2; i++) {
            const Place in_a = place_of(A, type, lane, i), in_b = place_of(B, type, lane, i);
            a[in_a.row][in_a.column] = element(type, lanes[lane]->a, i);
            if (i < inner / 4) b[in_b.row][in_b.column] = element(type, lanes[lane]->b, i);
        }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++) {
            const auto [row, column] = place_of(C, type, lane, i);
            float sum = lanes[lane]->c[i];
            for (int first = 0; first < inner; first += BLOCK) {
                double terms[BLOCK + 1] = {sum};
                for (int k = 0; k < BLOCK; k++) terms[k + 1] = a[row][first + k] * b[first + k][column];
                sum = truncated_sum(terms);
            }
            lanes[lane]->d[i] = sum;
        }
}
