// The state of vocab/reductions/sample.py, with the noise of vocab/noise.py.
#include "cuts.h"
#include "scores.h"

namespace ragged {

template <class T>
struct PerRow {
  const T* values;  // null if all rows have `value`
  T value;

  T operator[](int64_t row) const { return values ? values[row] : value; }
};

struct Draw {
  Matrix state;
  PerRow<int64_t> seed, stream, position, top_k;
  PerRow<double> temperature, top_p, min_p;
  int64_t centred, counts, finds_floor, min_p_first;
};

// The results of a whole call, in the order of sample.py's OUTPUTS. Those that are not wanted are null.
struct Drawn {
  int64_t *token_ids, *num_kept;
  float *logprobs, *entropy;
};

namespace {

using namespace columns::sample;
namespace scores = columns::scores;

// Philox4x32-10. Each word lies in the low half of a 64-bit lane, whose high half holds rubbish.
class Philox {
 public:
  static constexpr int kCounters = kLanes / 2;

  Philox(uint64_t seed, uint64_t stream, uint64_t position) : stream_(stream), position_(position) {
    for (uint64_t round = 0; round < 10; ++round)
      keys_[round][0] = seed + round * 0x9E3779B9, keys_[round][1] = (seed >> 32) + round * 0xBB67AE85;
  }

  // Lane i of words[n][j] belongs to the token 4 * (first + n * kCounters + i) + j.
  template <int Chains>
  INLINE void operator()(uint64_t first, Longs (&words)[Chains][4]) const {
    Longs lane;
    for (int i = 0; i < kCounters; ++i) lane[i] = i;
    for (int n = 0; n < Chains; ++n) {
      auto& [c0, c1, c2, c3] = words[n];
      c0 = lane + (first + n * kCounters), c1 = Longs{} + stream_, c2 = Longs{} + position_, c3 = c2 >> 32;
    }
#pragma GCC unroll 10
    for (const auto& key : keys_)
      for (auto& [c0, c1, c2, c3] : words) {
        const Longs p0 = multiply_halves(c0, Longs{} + 0xD2511F53), p1 = multiply_halves(c2, Longs{} + 0xCD9E8D57);
        c0 = p1 >> 32 ^ c1 ^ key[0], c1 = p1, c2 = p0 >> 32 ^ c3 ^ key[1], c3 = p0;
      }
  }

 private:
  uint64_t keys_[10][2], stream_, position_;
};

double gumbel(uint32_t word) { return -std::log(-std::log1p(-(word + 0.5) * 0x1p-32)); }

// The noise is below -log v, so only a word below this can make up such a deficit. Few are, and only those take logs.
uint32_t winning_words(double deficit) { return std::min(std::exp(-deficit) * 0x1p32, 0x1p32 - 1); }

// The noise that a y needs to take the lead.
double deficit(float y, double sharpness, const double* state) { return (state[DRAWN] - y) * sharpness + state[NOISE]; }

void contend(float y, int64_t id, uint32_t word, double sharpness, double* state) {
  const double needed = deficit(y, sharpness, state);
  if (!(needed < (__builtin_clz(word | 1) + 2) * kLn2)) return;
  if (const double noise = gumbel(word); noise > needed) state[DRAWN] = y, state[NOISE] = noise, state[TOKEN] = id;
}

void offer(const Block& block, float maximum, double sharpness, const Philox& philox, double* state) {
  if (!(deficit(maximum, sharpness, state) < 33 * kLn2)) return;
  const uint32_t limit = winning_words(deficit(maximum, sharpness, state));
  constexpr int kChains = kRegisters / 8;  // one alone would wait on its ten rounds
  constexpr int64_t kCounters = kChains * Philox::kCounters;
  for (int64_t first = block.id_at(0) / 4; 4 * first < block.id_at(block.count); first += kCounters) {
    Longs words[kChains][4];
    philox(first, words);
    auto least = [](Bits a, Longs b) { return a < (Bits)b ? a : (Bits)b; };
    uint64_t lanes = 0;
    for (int n = 0; n < kChains; ++n) {
      const auto& [a, b, c, d] = words[n];
      lanes |= uint64_t(lane_bits(least(least(least((Bits)a, b), c), d) <= limit)) << n * kLanes;
    }
    for (lanes &= 0x5555555555555555; lanes; lanes &= lanes - 1) {
      const int counter = __builtin_ctzll(lanes) / 2, n = counter / Philox::kCounters, lane = counter % Philox::kCounters;
      for (int64_t j = 0, id = 4 * (first + counter); j < 4; ++j, ++id)
        if (const int64_t i = block.place_of(id); i >= 0) contend(block.y[i], id, words[n][j][lane], sharpness, state);
    }
  }
}

// After a cut most blocks keep a token or two, which are quicker one by one. False, with nothing done, if there are more.
bool fold_few(const Block& block, float floor, double sharpness, const Philox& philox, double* state) {
  constexpr int kFew = 6;
  int64_t places[kFew + kLanes], count = 0;
  for (int64_t i = 0; i < block.padded && count <= kFew; i += kLanes)
    for (uint32_t lanes = lane_bits(~(block[i] < floor)); lanes; lanes &= lanes - 1)
      places[count++] = i + __builtin_ctz(lanes);
  for (int64_t i = 0; i < count && count <= kFew; ++i) {
    const float y = block.y[places[i]];
    const int64_t id = block.id_at(places[i]);
    Longs words[1][4];
    philox(id / 4, words);
    contend(y, id, words[0][id % 4][0], sharpness, state);
    scores::add_one(y, sharpness, state + SCORES), ++state[KEPT];
  }
  return count <= kFew;
}

void offer_greedily(const Block& block, float maximum, double* state) {
  if (!(maximum > state[DRAWN])) return;
  state[DRAWN] = maximum, state[TOKEN] = block.id_at(std::find(block.y, block.y + block.count, maximum) - block.y);
}

// A cut reads its row several times, so a row that has steps to apply is made once. It lasts until the next call.
Tile held(const Tile& tile, int64_t row) {
  thread_local std::vector<float> y;
  y.resize(tile.width);
  for (int64_t column = 0; column < tile.width; column += kBlock) {
    const Block block(tile, row, column);
    std::copy_n(block.y, block.count, y.data() + column);
  }
  Tile plain = tile;
  plain.x = {y.data(), nullptr, 0, 1, kFloat32};
  plain.bias = plain.mask = {}, plain.edits = {}, plain.softcap = 0, plain.rounding = kFloat32;
  return plain;
}

void fold_row(const Draw& draw, const Tile& given, int64_t row) {
  const bool is_cut = draw.finds_floor && (draw.top_k[row] > 0 || draw.top_p[row] < 1 || draw.min_p[row]);
  const Tile tile = is_cut && given.has_steps() ? held(given, row) : given;
  double* state = draw.state.at<double>(row);
  const double sharpness = tile.sharpness_of(row);
  const bool greedy = !draw.temperature[row];
  std::vector<float> maxima;
  if (is_cut) {
    Cuts cuts(tile, row);
    if (std::isfinite(cuts.maximum)) {  // otherwise the sums will show that the row is undefined
      state[FLOOR] = cuts.floor(draw.top_k[row], draw.top_p[row], draw.min_p[row], draw.min_p_first);
      maxima = std::move(cuts.maxima);
    }
  }
  const float floor = at_least(state[FLOOR]);
  const Philox philox(draw.seed[row], draw.stream[row], draw.position[row]);
  for (int64_t column = 0; column < tile.width; column += kBlock) {
    if (!maxima.empty() && maxima[column / kBlock] < floor) continue;
    Block block(tile, row, column);
    if (floor > -kInf && !greedy && fold_few(block, floor, sharpness, philox, state)) continue;
    if (floor > -kInf) block.ban_below(floor);
    const float maximum = maxima.empty() ? block.maximum() : maxima[column / kBlock];
    scores::add_block(block, maximum, sharpness, draw.centred, false, state + SCORES);
    if (draw.counts) state[KEPT] += scores::count_greater(block, -kInf);
    if (greedy) offer_greedily(block, maximum, state);
    else offer(block, maximum, sharpness, philox, state);
  }
}

bool is_valid(const Draw& draw, int64_t row) {
  const double temperature = draw.temperature[row], top_p = draw.top_p[row], min_p = draw.min_p[row];
  return temperature >= 0 && temperature < kInf && draw.position[row] >= 0 && draw.top_k[row] >= -1 && top_p > 0 &&
         top_p <= 1 && min_p >= 0 && min_p <= 1;
}

// `Sample.run` and `Sample.read` of one row.
void draw_row(Draw draw, const Tile& tile, const Drawn& out, int64_t row) {
  double state[int(SCORES) + int(scores::PICKED)] = {}, *sums = state + SCORES;
  state[FLOOR] = state[DRAWN] = sums[scores::MAX] = -kInf;
  draw.state = {state, nullptr, 0, 1, {}};
  fold_row(draw, tile, row);
  const scores::Reader read{sums, tile.sharpness_of(row)};
  const bool defined = sums[scores::SUM] > 0, greedy = !draw.temperature[row];
  scores::put(out.token_ids, row, defined ? state[TOKEN] : -1);
  scores::put(out.num_kept, row, !defined ? 0 : greedy ? 1 : state[KEPT]);
  scores::put(out.logprobs, row, !defined ? NAN : greedy ? 0 : read.logprob(state[DRAWN]));
  scores::put(out.entropy, row, !defined ? NAN : greedy ? 0 : read.entropy());
}

}  // namespace

EXPORT bool sample_call(const Draw* draw, const Tile* tile, const Drawn* results) {
  for (int64_t row = 0; row < tile->rows; ++row)
    if (!is_valid(*draw, row)) return false;
  for_each_row(*tile, [&](int64_t row) { draw_row(*draw, *tile, *results, row); });
  return true;
}

EXPORT void sample_fold(const Draw* draw, const Tile* tile) {
  for_each_row(*tile, [&](int64_t row) { fold_row(*draw, *tile, row); });
}

}  // namespace ragged
