// Nothing is sorted. Each filter keeps the tokens above some logit, so it is enough to list the band of tokens around
// that logit and to bisect there. An estimate places the band; one that is wrong only costs a pass.
// One thread makes a whole draw, so neither the batch nor the threads can change it.
#include "ops/sampling.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <numeric>
#include <ranges>
#include <utility>

namespace engine {
namespace {

constexpr Index BLOCK = SamplingKernel::BLOCK;
constexpr Index STRIDE = 64;          // estimates are made from one token in so many
constexpr double MARGIN = 2.5;        // in standard deviations of an estimate
constexpr double FLAT = 32 * STRIDE;  // a total weight, of which the best token has 1

struct Settings {
    float temperature, min_p, top_k, top_p, uniform;
};

float just_below(float value) { return std::nextafter(value, -INFINITY); }

// The lowest float in (low, high] from which on `holds`, or else `high`.
float bisect(float low, float high, auto holds) {
    const auto ordered = [](int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; };  // its own inverse
    int64_t no = ordered(std::bit_cast<int32_t>(low)), yes = ordered(std::bit_cast<int32_t>(high));
    while (yes - no > 1) {
        const int64_t middle = std::midpoint(no, yes);
        (holds(std::bit_cast<float>(ordered(int32_t(middle)))) ? yes : no) = middle;
    }
    return std::bit_cast<float>(ordered(int32_t(yes)));
}

// The index at which the running weight passes `share` of the whole, which then says how far into that index it is.
template <class T>
Index locate(const T* weights, Index count, double& share) {
    const double total = std::accumulate(weights, weights + count, 0.0);
    const double target = std::min(share * total, std::nextafter(total, 0.0));
    double before = 0;
    Index index = 0;
    while (index < count - 1 && before + weights[index] <= target) before += weights[index++];
    share = (target - before) / weights[index];
    return index;
}

// Some of a row's tokens, in any order, with room for whole blocks.
struct Tokens {
    const SamplingKernel& kernel;
    int32_t* ids;
    float *logits, *weights;
    Index count = 0;

    void weigh(Weighing weighing) {
        pad();
        for (Index i = 0; i < count; i += BLOCK) kernel.weigh(logits + i, weighing, weights + i);
    }

    void weigh_equally() {
        pad();
        std::fill_n(weights, round_up(count, BLOCK), 1.f);
    }

    double weight_above(float bound) const {
        double sum = 0;
        for (Index i = 0; i < count; i += BLOCK) sum += kernel.sum_above(logits + i, weights + i, bound);
        return sum;
    }

    // The logit in (low, high] at which the weight, from the best token down, reaches `needed`.
    float reaching(double needed, float low, float high) const {
        return bisect(low, high, [&](float bound) { return weight_above(bound) < needed; });
    }

    // Leaves the fewest best tokens that weigh `needed`, and one at least. All logits are in (low, high].
    void keep(double needed, float low, float high) {
        const float cut = reaching(std::max(needed, DBL_MIN), low, high);
        const int32_t last = last_of_the_tied(cut, needed - weight_above(cut));
        Index kept = 0;
        for (Index i = 0, end = count; i < end; i++) {
            const int32_t id = ids[kept] = ids[i];
            const float logit = logits[kept] = logits[i];
            weights[kept] = weights[i];
            kept += (logit > cut) | ((logit == cut) & (id <= last));
        }
        count = kept;
    }

private:
    // The id up to which the tokens that have this logit weigh `needed`.
    int32_t last_of_the_tied(float logit, double needed) const {
        const auto tied_up_to = [&](int32_t last) {
            int32_t tied = 0;
            for (Index i = 0; i < count; i++) tied += (logits[i] == logit) & (ids[i] <= last);
            return tied;
        };
        if (tied_up_to(INT32_MAX) <= 1) return INT32_MAX;
        const double taken = std::max(1.0, needed / weights[std::find(logits, logits + count, logit) - logits]);
        const auto candidates = std::views::iota(0, *std::max_element(ids, ids + count));
        return *std::ranges::partition_point(candidates, [&](int32_t id) { return tied_up_to(id) < taken; });
    }

    void pad() { std::fill(logits + count, logits + round_up(count, BLOCK), -INFINITY); }
};

// One draw from one row.
class Draw {
public:
    static Index scratch_bytes(Index size) {
        return round_up(ceil_div(size, BLOCK), BLOCK) * (sizeof(double) + sizeof(float)) +
               round_up(size, BLOCK) * (sizeof(int32_t) + 2 * sizeof(float));
    }

    Draw(const SamplingKernel& kernel, const float* logits, const float* next_row, Index size, byte* scratch)
        : kernel_(kernel),
          logits_(logits),
          fetching_(next_row),
          size_(size),
          blocks_(ceil_div(size, BLOCK)),
          sums_(take<double>(scratch, blocks_)),
          highest_(take<float>(scratch, blocks_)),
          band_{kernel, take<int32_t>(scratch, size), take<float>(scratch, size), take<float>(scratch, size)} {
        std::fill(std::copy(logits + size / BLOCK * BLOCK, logits + size, last_), last_ + BLOCK, -INFINITY);
        for (Index b = 0; b < blocks_; b++) highest_[b] = kernel.highest(block(b));
        best_ = std::max_element(highest_, highest_ + blocks_) - highest_;
        peak_ = highest_[best_];
    }

    bool is_finite() const { return std::isfinite(peak_); }

    Index best() const { return std::find(logits_ + best_ * BLOCK, logits_ + size_, peak_) - logits_; }

    Index choose(const Settings& settings) {
        if (!(settings.temperature > 0)) return best();
        weighing_ = {peak_, float(std::min<double>(std::numbers::log2e / settings.temperature, FLT_MAX))};
        // min-p is a bound on the logit too. What is under FLT_MIN weighs nothing.
        const double least = peak_ + settings.temperature * std::log(double(std::max(FLT_MIN, settings.min_p)));
        floor_ = just_below(bisect(-INFINITY, peak_, [&](float logit) { return logit >= least; }));

        if (settings.top_k >= 1 && settings.top_k < size_) {
            keep_best(Index(settings.top_k));
            if (settings.top_p < 1) band_.keep(settings.top_p * band_.weight_above(floor_), floor_, peak_);
        } else if (settings.top_p < 1) {
            keep_nucleus(settings.top_p);
        } else {
            split(floor_, floor_);
        }
        return pick(settings.uniform);
    }

private:
    template <class T>
    static T* take(byte*& scratch, Index count) {
        return reinterpret_cast<T*>(std::exchange(scratch, scratch + round_up(count, BLOCK) * sizeof(T)));
    }

    const float* block(Index b) const { return (b + 1) * BLOCK <= size_ ? logits_ + b * BLOCK : last_; }

    // Sums the weight above `high` by block, and makes the tokens in (low, high] the band. Gives the weights above
    // `high` and above `bound`, which is no higher.
    std::pair<double, double> split(float low, float high, float bound) {
        double above_high = 0, above_bound = 0;
        high_ = high;
        band_.count = 0;
        for (Index b = 0; b < blocks_; b++) {
            sums_[b] = 0;
            if (highest_[b] > bound) {
                fetch_next_row(b);
                const auto [first, second] = kernel_.weigh_above(block(b), weighing_, {high, bound});
                above_high += sums_[b] = first;
                above_bound += second;
            }
            if (low >= high || highest_[b] <= low) continue;
            const Index first = band_.count;
            band_.count += kernel_.find_between(block(b), low, high, band_.ids + first);
            for (Index i = first; i < band_.count; i++) band_.logits[i] = logits_[band_.ids[i] += b * BLOCK];
        }
        band_.weigh(weighing_);
        fetching_ = nullptr;
        return {above_high, above_bound};
    }

    double split(float low, float high) { return split(low, high, high).first; }

    // Memory is idle while a block is weighed, and the next draw will begin by waiting for it.
    void fetch_next_row(Index b) const {
        for (Index i = b * BLOCK; fetching_ && i < std::min(size_, (b + 1) * BLOCK); i += LINE / sizeof(float))
            __builtin_prefetch(fetching_ + i, 0, 2);
    }

    // Borrows the band, for the logits that pass min-p among evenly spaced ones.
    Tokens& list(const float* logits, Index count, Index stride) {
        band_.count = 0;
        for (Index i = 0; i < count; i += stride) {
            band_.logits[band_.count] = logits[i];
            band_.count += logits[i] > floor_;
        }
        return band_;
    }

    const Tokens& spaced() {
        list(logits_, size_, STRIDE).weigh(weighing_);
        return band_;
    }

    void keep_best(Index count) {
        // Each block's highest logit is a token's, so the best tokens are no lower than as many of the best of those.
        const bool is_few = 2 * count <= blocks_;
        const double expected = double(count) / STRIDE;
        Tokens& some = is_few ? list(highest_, blocks_, 1) : list(logits_, size_, STRIDE);
        some.weigh_equally();
        const double rank = is_few ? count : expected + MARGIN * (std::sqrt(expected) + 2);
        float low = just_below(some.reaching(rank, floor_, peak_));
        split(low, peak_);
        if (band_.count < count && low > floor_) split(low = floor_, peak_);
        band_.weigh_equally();
        band_.keep(count, low, peak_);
        band_.weigh(weighing_);
    }

    void keep_nucleus(double top_p) {
        // Where no token stands out, the total can be estimated too, and one pass finds it along with the band.
        double total = STRIDE * spaced().weight_above(floor_);
        const bool is_flat = total >= FLAT;
        if (!is_flat) total = split(floor_, floor_);
        auto [low, high] = around_the_cut(is_flat ? band_ : spaced(), (1 - top_p) * total);
        auto [above, above_bound] = split(low, high, is_flat ? floor_ : high);
        const double needed = std::max(top_p * (is_flat ? above_bound : total), DBL_MIN);
        if (above >= needed)
            above = split(low = high, peak_);
        else if (above + band_.weight_above(low) < needed && low > floor_)
            above = split(floor_, std::exchange(low, floor_));
        band_.keep(needed - above, low, high_);
    }

    // Estimates under which logit the tokens weigh `tail`. These are light and many, so a few of them tell it well.
    std::pair<float, float> around_the_cut(const Tokens& some, double tail) const {
        const double all = some.weight_above(floor_);
        const auto estimate = [&](float logit) { return STRIDE * (all - some.weight_above(logit)); };
        const auto error = [&](float logit) {
            return MARGIN * std::sqrt(STRIDE * tail * std::exp2((double(logit) - peak_) * weighing_.scale));
        };
        const float low = bisect(floor_, peak_, [&](float logit) { return estimate(logit) + error(logit) >= tail; });
        const double enough = tail + error(low);
        return {just_below(low), bisect(low, peak_, [&](float logit) { return estimate(logit) >= enough; })};
    }

    // First the block, then the token within it.
    Index pick(double uniform) {
        for (Index i = 0; i < band_.count; i++) sums_[size_t(band_.ids[i]) / BLOCK] += band_.weights[i];
        const Index b = locate(sums_, blocks_, uniform);
        if (sums_[b] == 0) return best();  // a thread that flushes denormals cannot tell 0 from what is just below it
        float weights[BLOCK];
        kernel_.weigh(block(b), weighing_, weights);
        for (Index i = 0; i < BLOCK; i++) weights[i] *= block(b)[i] > high_;
        for (Index i = 0; i < band_.count; i++)
            if (const size_t place = band_.ids[i] - b * BLOCK; place < BLOCK) weights[place] = band_.weights[i];
        return b * BLOCK + locate(weights, BLOCK, uniform);
    }

    const SamplingKernel& kernel_;
    const float *logits_, *fetching_;
    const Index size_, blocks_;
    float last_[BLOCK];  // a block that the row does not fill

    // What may be drawn: every token above `high_`, whose weights are summed by block, and those of the band.
    double* sums_;
    float* highest_;  // of each block
    Tokens band_;
    float high_ = 0;

    Index best_;  // the block
    float peak_, floor_ = 0;
    Weighing weighing_{};
};

}  // namespace

Operation sample(const Isa& isa, Rows logits, std::optional<Grid<float>> settings, Column tokens, Column finite) {
    require(logits.heads == 1 && logits.width > 0 && logits.width <= INT32_MAX - BLOCK,
            "logits must be [rows, vocabulary]");
    require(tokens.rows == logits.rows && finite.rows == logits.rows, "tokens and finite must be [rows]");
    require(!settings || (settings->rows == logits.rows && settings->columns == 5), "settings must be [rows, 5]");
    const auto run = [=, &isa](Context& context) {
        context.team.parallel(logits.rows, Draw::scratch_bytes(logits.width), [&](Index row, byte* scratch) {
            const auto setting = [&](Index column) { return settings ? (*settings)(row, column) : 0; };
            const float* next_row = row + 1 < logits.rows ? logits.at(row + 1) : nullptr;
            Draw draw(isa.sampling, logits.at(row), next_row, logits.width, scratch);
            finite[row] = draw.is_finite();
            tokens[row] = finite[row] ? draw.choose({setting(0), setting(1), setting(2), setting(3), setting(4)}) : 0;
        });
    };
    return {.run = run, .inputs = {logits}};
}

}  // namespace engine
