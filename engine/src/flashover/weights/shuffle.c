// Moves the bits of each row of a matrix as two tables say. `shuffle.py` makes the tables.
//
// Rows are taken a tile at a time, and turned on their side, so that a term is a few vector instructions for them all.

#include <stdint.h>
#include <string.h>

enum { TILE = 32 };

// A word of the result is its `flip` and its terms, joined by exclusive or. Its band is [rows, width], and follows
// bands with `before` words to a row.
typedef struct {
    uint32_t terms, flip, before, width, column;
} Word;

// Some bits of one of the row's words, shifted one way or the other.
typedef struct {
    uint32_t source, left, right, mask;
} Term;

void shuffle(const uint8_t *source, uint32_t *target, size_t rows, size_t row_bytes, const Word *words, size_t count,
             const Term *terms) {
    const size_t whole = row_bytes / 4;
    _Alignas(64) uint32_t tile[whole + 1][TILE];
    memset(tile, 0, sizeof tile);
    for (size_t first = 0; first < rows; first += TILE) {
        const size_t held = rows - first < TILE ? rows - first : TILE;
        for (size_t lane = 0; lane < held; lane++) {
            const uint8_t *row = source + (first + lane) * row_bytes;
            for (size_t at = 0; at < whole; at++) memcpy(&tile[at][lane], row + 4 * at, 4);
            memcpy(&tile[whole][lane], row + 4 * whole, row_bytes % 4);
        }
        const Term *term = terms;
        for (const Word *word = words; word < words + count; word++) {
            uint32_t sum[TILE] = {0};
            for (const Term *end = term + word->terms; term < end; term++) {
                const uint32_t *bits = tile[term->source], left = term->left, right = term->right, mask = term->mask;
                for (int lane = 0; lane < TILE; lane++) sum[lane] ^= bits[lane] << left >> right & mask;
            }
            const uint32_t flip = word->flip;
            const size_t width = word->width;
            uint32_t *place = target + rows * word->before + first * width + word->column;
            for (size_t lane = 0; lane < held; lane++) place[lane * width] = sum[lane] ^ flip;
        }
    }
}
