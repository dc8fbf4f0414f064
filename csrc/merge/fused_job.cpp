#include "merge/fused_job.h"

#include <cstring>
#include <functional>

#include "device/cuda/memory.h"
#include "device/spot_check.h"
#include "merge/encoder.h"
#include "quant/codec.h"

namespace lorabake::cuda {
namespace {

// The check and the statistics are the host's work, and each run of rows is two transfers.
constexpr int64_t kSampleWeights = 1 << 17;
constexpr int64_t kMinSampleRuns = 8;
constexpr int64_t kMaxSampleRuns = 64;
// The kernel counts rows and columns in 32 bits.
constexpr int64_t kMaxSide = 1 << 30;

using Allocation = std::unique_ptr<uint8_t, std::function<void(uint8_t*)>>;

Allocation allocate(Queue queue, int64_t size) {
  const Runtime& cuda = runtime();
  return {static_cast<uint8_t*>(cuda.allocate(queue, size)),
          [&cuda, queue](uint8_t* own) { cuda.release(queue, own); }};
}

bool is_aligned(const uint8_t* address) { return reinterpret_cast<uintptr_t>(address) % kAlignment == 0; }

int index_of(const Type& type) {
  return static_cast<int>(std::ranges::find(kFusedTypes, type.name) - std::begin(kFusedTypes));
}

// Whether the kernel can do the task, from types and shapes alone. Blocks that are rounded to nearest are ggml's to
// quantize.
bool is_fusable(const Task& task, const ModelTensor& stored, const RunOptions& options) {
  const Type& type = stored.tensor.type();
  const auto reads_nothing = [](const AppliedPatch& applied) {
    return applied.bound->patch.footprint.reads == Footprint::Reads::kNothing;
  };
  return options.mode == Mode::kMerge && !task.compare && !task.scale_in && !requantizes(task, stored) &&
         index_of(type) < std::ssize(kFusedTypes) && stored.shape == stored.tensor.shape() &&
         stored.tensor.strides().empty() && stored.width % type.block_weights == 0 &&
         std::max(stored.rows(), stored.width) <= kMaxSide && std::ranges::all_of(stored.patches, reads_nothing) &&
         (!type.is_blocked() || (task.importance.empty() && options.rounding != Rounding::kNearest));
}

std::optional<std::vector<LowRankPiece>> pieces_of(const ModelTensor& stored) {
  try {
    return low_rank_pieces(stored);
  } catch (const Error& error) {
    if (error.code() != code::kUnsupported) throw;
    return std::nullopt;
  }
}

// All that the kernel reads but the weights, for one transfer: ErrorFlags, the Pieces, then their factors.
class KernelArgs {
 public:
  explicit KernelArgs(const std::vector<LowRankPiece>& pieces)
      : piece_count_(static_cast<int32_t>(pieces.size())),
        factors_start_(Range{0, kPiecesStart + piece_count_ * int64_t{sizeof(Piece)}}.aligned(kAlignment).end),
        words_(factors_start_ / sizeof(float)) {
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Piece piece = pack(pieces[i]);
      std::memcpy(&words_[(kPiecesStart + i * sizeof(Piece)) / sizeof(float)], &piece, sizeof(piece));
    }
  }

  int64_t bytes() const { return std::ssize(words_) * int64_t{sizeof(float)}; }

  void upload(Queue queue, uint8_t* address, Launch& launch) const {
    runtime().copy(queue, address, words_.data(), bytes());
    launch.errors = reinterpret_cast<ErrorFlags*>(address);
    launch.pieces = reinterpret_cast<const Piece*>(address + kPiecesStart);
    launch.piece_count = piece_count_;
    launch.factors = reinterpret_cast<const float*>(address + factors_start_);
  }

 private:
  static constexpr int64_t kPiecesStart = kAlignment;

  Piece pack(const LowRankPiece& piece) {
    const Range rows = piece.rows.aligned(kPieceRows);
    const Range columns = piece.columns.aligned(kPieceColumns);
    return {.up = append(piece.up.transposed(), piece.rows, rows),
            .down = append(piece.down, piece.columns, columns),
            .rank = static_cast<int32_t>(piece.down.rows),
            .first_row = static_cast<int32_t>(rows.begin),
            .rows = static_cast<int32_t>(rows.size()),
            .first_column = static_cast<int32_t>(columns.begin),
            .columns = static_cast<int32_t>(columns.size())};
  }

  int64_t append(const Matrix& factor, Range own, Range padded) {
    const int64_t start = std::ssize(words_);
    words_.resize(start + factor.rows * padded.size());
    for (int64_t k = 0; k < factor.rows; ++k)
      std::copy_n(factor.row(k), own.size(), &words_[start + k * padded.size() + own.begin - padded.begin]);
    return start - factors_start_ / int64_t{sizeof(float)};
  }

  int32_t piece_count_;
  int64_t factors_start_;
  std::vector<float> words_;
};

// Some rows, as the host merges them, to compare the device's with. Making it reads the input.
class HostSample {
 public:
  HostSample(const TensorDelta& delta, const Encoder& encoder, size_t adapter_count)
      : delta_(delta),
        stored_(*delta.weights().stored),
        type_(stored_.tensor.type()),
        adapter_count_(adapter_count),
        sample_(delta.sample(std::clamp(kSampleWeights / stored_.width, kMinSampleRuns, kMaxSampleRuns))) {
    expected_ = decoded([&](Range run, int64_t row, uint8_t* data) {
      const Range elements = run.scaled(stored_.width);
      const int64_t columns = type_.is_blocked() ? type_.block_weights : elements.size();
      const CodecTile tile = {elements.size() / columns, columns, elements.begin, columns};
      delta.weights().read_bytes(run, data);
      if (!encoder.encode(tile, data, sample_.weights.row(row), sample_.delta.row(row))) unencodable_ = run;
    });
  }

  // The same rows of the device's result.
  Matrix download(Queue queue, const uint8_t* result) const {
    return decoded([&](Range run, int64_t /*row*/, uint8_t* data) {
      const Range elements = run.scaled(stored_.width);
      runtime().copy(queue, data, result + type_.bytes(elements.begin), type_.bytes(elements.size()));
    });
  }

  // Both sides round by the same rules and random numbers. But a last bit of f32 may tip a weight, or with its scale a
  // block, which then differs by about twice its squared rounding error. That may happen to a few, or to one in 16.
  void check(const Matrix& merged) const {
    if (unencodable_) throw encode_error(delta_.weights(), *unencodable_, type_);
    const auto square = [](double value) { return value * value; };
    Comparison sums;
    double all_noise = 0;
    double most_noise = 0;
    for (int64_t first = 0; first < std::ssize(merged.values); first += type_.block_weights) {
      double noise = 0;
      for (int64_t i = first; i < first + type_.block_weights; ++i) {
        const double expected = expected_.values[i];
        sums.difference += square(merged.values[i] - expected);
        sums.change += square(sample_.delta.values[i]);
        sums.weights += square(sample_.weights.values[i]);
        noise += square(expected - sample_.weights.values[i] - sample_.delta.values[i]);
      }
      all_noise += noise;
      most_noise = std::max(most_noise, noise);
    }
    sums.allowance = 2 * (4 * most_noise + all_noise / 16);
    sums.check("the fused CUDA kernel", stored_.tensor.name());
  }

  Statistics measure(Matrix merged) const {
    Statistics all(adapter_count_);
    double touched = 0;
    for (int64_t row = 0; row < stored_.rows(); ++row) touched += delta_.touches({row, row + 1}) ? 1 : 0;
    // Unchanged rows are taken to be as large as the changed ones.
    const double unchanged_per_changed = static_cast<double>(stored_.rows()) / std::max(touched, 1.0) - 1;
    for (int64_t index = 0, row = 0; const Range run : sample_.runs) {
      Statistics changed(adapter_count_);
      changed.add_tile(sample_.weights.row(row), sample_.delta.row(row), by_adapter(run), merged.row(row),
                       run.size() * stored_.width);
      Statistics unchanged(adapter_count_);
      unchanged.add_unchanged(sample_.weights.slice({row, row + run.size()}));
      const double factor = sample_.factors[index++];
      all.add(changed, factor);
      all.add(unchanged, factor * unchanged_per_changed);
      row += run.size();
    }
    return all;
  }

 private:
  // The values of all runs, where fill(run, its first row in the sample, data) gives the bytes of one.
  Matrix decoded(const std::function<void(Range, int64_t, uint8_t*)>& fill) const {
    Matrix values(sample_.weights.rows, stored_.width);
    for (int64_t row = 0; const Range run : sample_.runs) {
      const int64_t count = run.size() * stored_.width;
      std::vector<uint8_t> data(type_.bytes(count));
      fill(run, row, data.data());
      decode(type_, data.data(), values.row(row), count);
      row += run.size();
    }
    return values;
  }

  Matrix by_adapter(Range run) const {
    if (adapter_count_ == 1) return {};
    Matrix sum(run.size(), stored_.width);
    Matrix parts(static_cast<int64_t>(adapter_count_), std::ssize(sum.values));
    delta_.band(run).write({run, {0, stored_.width}, sum.values.data()}, nullptr, &parts);
    return parts;
  }

  const TensorDelta& delta_;
  const ModelTensor& stored_;
  const Type& type_;
  size_t adapter_count_;
  RowSample sample_;
  Matrix expected_;
  std::optional<Range> unencodable_;
};

class FinishedJob final : public Job {
 public:
  FinishedJob(int64_t bytes, Statistics statistics) : bytes_(bytes), statistics_(std::move(statistics)) {}

  int64_t band_count() const override { return 1; }
  int64_t run_band(int64_t /*band*/, Workspace& /*workspace*/) override { return bytes_; }
  void finish(JobOutcome& outcome) const override { outcome.statistics = statistics_; }

 private:
  int64_t bytes_;
  Statistics statistics_;
};

void check_error_flags(Queue queue, const Launch& launch, const Tensor& tensor) {
  ErrorFlags errors = {};
  runtime().copy(queue, &errors, launch.errors, sizeof(errors));
  if (errors.is_damaged != 0) {
    throw Error(code::kNotFinite, tensor.source()->label(), ": ", tensor.name(),
                " holds NaN or infinity; the model is damaged");
  }
  if (errors.overflows != 0) {
    throw Error(code::kOverflow, "the result for ", tensor.name(), " is too large for ", tensor.type().name,
                "; lower the strength");
  }
}

// The input, if the kernel can read it where it lies.
const uint8_t* address_on(Queue queue, const Tensor& input) {
  const Memory* memory = memory_of(*input.source());
  const bool is_there = memory != nullptr && memory->queue().device == queue.device;
  return is_there && is_aligned(memory->address() + input.offset()) ? memory->address() + input.offset() : nullptr;
}

}  // namespace

std::unique_ptr<Job> fused_job(const Task& task, const RunContext& context, StackGuard& stacks) {
  const Weights& weights = context.weights[task.tensor];
  const ModelTensor& stored = *weights.stored;
  const Tensor& input = weights.tensor;
  const Memory* memory = task.sink ? memory_of(*task.sink) : memory_of(*input.source());
  if (memory == nullptr || !is_fusable(task, stored, context.options)) return nullptr;
  const Queue queue = memory->queue();
  const uint8_t* source = address_on(queue, input);
  if (task.sink ? !is_aligned(memory->address() + task.offset) : source == nullptr) return nullptr;
  const std::optional<std::vector<LowRankPiece>> pieces = pieces_of(stored);
  if (!pieces) return nullptr;

  const KernelArgs args(*pieces);
  const Allocation device_args = allocate(queue, args.bytes());
  const Allocation scratch = task.sink ? nullptr : allocate(queue, input.bytes());
  uint8_t* destination = task.sink ? memory->address() + task.offset : scratch.get();
  if (!device_args || destination == nullptr) return nullptr;

  // These read the input, and so come before it may be overwritten.
  const TensorDelta delta(context.weights, weights);
  const Encoder encoder(task, delta, context.options.rounding);
  const HostSample sample(delta, encoder, context.adapter_count);

  if (source == nullptr) task.sink->copy(task.offset, input.bytes(), *input.source(), input.offset());
  Launch launch = {};
  launch.type = index_of(input.type());
  launch.source = source == nullptr ? destination : source;
  launch.destination = destination;
  launch.rows = static_cast<int32_t>(stored.rows());
  launch.width = static_cast<int32_t>(stored.width);
  launch.seed = encoder.seed();
  launch.rounding = encoder.rounding();
  args.upload(queue, device_args.get(), launch);
  stacks.watch(queue);
  if (!runtime().run(queue, launch)) return nullptr;
  check_error_flags(queue, launch, input);
  Matrix merged = sample.download(queue, destination);
  sample.check(merged);
  return std::make_unique<FinishedJob>(input.bytes(), sample.measure(std::move(merged)));
}

}  // namespace lorabake::cuda
