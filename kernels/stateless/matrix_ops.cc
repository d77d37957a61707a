// The matrix ops that TensorFlow's Orthogonal and Identity initializers use. Each op takes a matrix
// or a batch of matrices.
#include <algorithm>

#include "eigen3/Eigen/QR"
#include "kernels/stateless/stateless.h"

namespace tensoryard {
namespace {

using Matrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Enough for a matrix of 4,096 by 4,096.
constexpr int64_t kMaxQrSteps = int64_t{1} << 36;

struct Matrices {
  int64_t diagonal() const { return std::min(rows, columns); }

  Shape batch;
  int64_t rows = 0;
  int64_t columns = 0;
};

absl::StatusOr<Matrices> MatricesOf(const Tensor& tensor) {
  if (tensor.rank() < 2)
    return Invalid("expected a matrix or a batch of them, got %s", tensor.spec());
  const Dims shape = tensor.shape();
  return Matrices{ToShape(shape.first(shape.size() - 2)), shape[shape.size() - 2], shape.back()};
}

// kPanelWidth reflections are applied at a time, to kStripWidth columns. One such step takes tens
// of milliseconds at most, and cancellation is checked between steps.
constexpr Eigen::Index kPanelWidth = 48;
constexpr Eigen::Index kStripWidth = 256;

template <typename Reflections>
absl::Status Reflect(const Reflections& reflections, Eigen::Ref<Eigen::MatrixXd> matrix) {
  for (Eigen::Index first = 0; first < matrix.cols(); first += kStripWidth) {
    TY_RETURN_IF_ERROR(CurrentWork::CheckWanted());
    matrix.middleCols(first, std::min(kStripWidth, matrix.cols() - first))
        .applyOnTheLeft(reflections);
  }
  return absl::OkStatus();
}

// Householder's method, a panel of columns at a time so that it can be cancelled. It leaves R in
// the upper triangle of `factors`, and turns the identity in `basis` into Q.
absl::Status Factor(Eigen::MatrixXd& factors, Eigen::MatrixXd& basis) {
  const Eigen::Index rows = factors.rows();
  const Eigen::Index diagonal = std::min(rows, factors.cols());
  std::vector<Eigen::HouseholderQR<Eigen::Ref<Eigen::MatrixXd>>> panels;
  panels.reserve(diagonal / kPanelWidth + 1);
  for (Eigen::Index first = 0; first < diagonal; first += kPanelWidth) {
    const Eigen::Index width = std::min(kPanelWidth, diagonal - first);
    Eigen::Ref<Eigen::MatrixXd> panel = factors.block(first, first, rows - first, width);
    TY_RETURN_IF_ERROR(
        Reflect(panels.emplace_back(panel).householderQ().transpose(),
                factors.bottomRightCorner(rows - first, factors.cols() - first - width)));
  }
  for (; !panels.empty(); panels.pop_back()) {
    const Eigen::Index first = (std::ssize(panels) - 1) * kPanelWidth;
    TY_RETURN_IF_ERROR(Reflect(panels.back().householderQ(),
                               basis.bottomRightCorner(rows - first, basis.cols() - first)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Outputs> Qr(const OpContext& ctx) {
  const Tensor& input = ctx.input("input");
  TY_ASSIGN_OR_RETURN(const Matrices shape, MatricesOf(input));
  const int64_t rows = shape.rows;
  const int64_t columns = shape.columns;
  const int64_t inner = ctx.attr<bool>("full_matrices") ? rows : shape.diagonal();
  if (!IsFloating(input.dtype())) return Invalid("input must be floats, got %s", input.spec());
  if (SaturatingProduct(input.size(), inner) > kMaxQrSteps)
    return Invalid("it factors up to 4,096 by 4,096 elements, or as much work; got %s",
                   input.spec());
  TY_ASSIGN_OR_RETURN(const Tensor wide, Cast(input, DType::kFloat64, ctx.scratch()));
  const Shape q_shape = Concat(shape.batch, {rows, inner});
  const Shape r_shape = Concat(shape.batch, {inner, columns});
  TY_ASSIGN_OR_RETURN(Tensor q, Tensor::Zeros(DType::kFloat64, q_shape, ctx.scratch()));
  TY_ASSIGN_OR_RETURN(Tensor r, Tensor::Zeros(DType::kFloat64, r_shape, ctx.scratch()));
  TY_ASSIGN_OR_RETURN(const Reservation room,
                      ctx.scratch().Reserve(2 * (wide.data_bytes() + q.data_bytes())));
  for (int64_t i = 0; i * rows * inner < q.size(); ++i) {
    Eigen::MatrixXd factors =
        Eigen::Map<const Matrix>(wide.values<double>().data() + i * rows * columns, rows, columns);
    Eigen::MatrixXd basis = Eigen::MatrixXd::Identity(rows, inner);
    TY_RETURN_IF_ERROR(Factor(factors, basis));
    Eigen::Map<Matrix>(q.mutable_values<double>().data() + i * rows * inner, rows, inner) = basis;
    Eigen::Map<Matrix>(r.mutable_values<double>().data() + i * inner * columns, inner, columns) =
        factors.topRows(inner).triangularView<Eigen::Upper>();
  }
  TY_ASSIGN_OR_RETURN(q, Cast(q, input.dtype(), ctx.allocator()));
  TY_ASSIGN_OR_RETURN(r, Cast(r, input.dtype(), ctx.allocator()));
  return Outputs{q, r};
}
TY_REGISTER_OP(
    StatelessOp("Qr")
        .Input("input")
        .AttrOr("full_matrices", false)
        .Output("q")
        .Output("r")
        .Doc("Factors matrices of floats into an orthonormal `q` and an upper triangular `r`."),
    Pure<Qr, true>);

// The main diagonals, as a view of the matrices.
absl::StatusOr<StridedView> Diagonals(const OpContext& ctx, const Tensor& matrices) {
  TY_ASSIGN_OR_RETURN(const Matrices shape, MatricesOf(matrices));
  TY_ASSIGN_OR_RETURN(const std::vector<int64_t> band, ctx.IntegersInput("k", 2));
  if (std::ranges::count(band, 0) != std::ssize(band))
    return absl::UnimplementedError("it takes only the main diagonal, where k is 0");
  StridedView view = WholeView(matrices.shape());
  view.shape = Concat(shape.batch, {shape.diagonal()});
  view.strides.pop_back();
  ++view.strides.back();
  return view;
}

absl::StatusOr<Tensor> GetDiagonals(const OpContext& ctx) {
  TY_ASSIGN_OR_RETURN(const StridedView view, Diagonals(ctx, ctx.input("input")));
  return Extract(ctx.input("input"), view, ctx.allocator());
}
TY_REGISTER_OP(StatelessOp("MatrixDiagPartV3")
                   .Input("input")
                   .Input("k")
                   .Input("padding_value")
                   .Output("diagonal")
                   .Doc("The main diagonal of each matrix. `k` must be 0."),
               Pure<GetDiagonals>);

absl::StatusOr<Tensor> WithDiagonals(const OpContext& ctx, const Tensor& matrices) {
  const Tensor& diagonal = ctx.input("diagonal");
  TY_RETURN_IF_ERROR(CheckSameDType(matrices, diagonal));
  TY_ASSIGN_OR_RETURN(const StridedView view, Diagonals(ctx, matrices));
  if (diagonal.shape() != view.shape)
    return Invalid("diagonal must have the shape %s, got %s", ShapeString(view.shape),
                   diagonal.spec());
  TY_ASSIGN_OR_RETURN(Tensor result, matrices.Clone(ctx.allocator()));
  CopyStrided(ElementSize(result.dtype()), diagonal.data(), WholeView(view.shape),
              result.mutable_data(), view);
  return std::move(result).OwnText(ctx.allocator());
}

absl::StatusOr<Tensor> SetDiagonals(const OpContext& ctx) {
  return WithDiagonals(ctx, ctx.input("input"));
}
TY_REGISTER_OP(StatelessOp("MatrixSetDiagV3")
                   .Input("input", "T")
                   .Input("diagonal", "T")
                   .Input("k")
                   .Output("output")
                   .Doc("The matrices with another main diagonal. `k` must be 0."),
               Pure<SetDiagonals>);

absl::StatusOr<Tensor> MakeDiagonals(const OpContext& ctx) {
  const Dims shape = ctx.input("diagonal").shape();
  if (shape.empty()) return Invalid("diagonal must not be a scalar");
  TY_ASSIGN_OR_RETURN(const int64_t rows, ctx.IntegerInput("num_rows"));
  TY_ASSIGN_OR_RETURN(const int64_t columns, ctx.IntegerInput("num_cols"));
  const Shape full =
      Concat(shape.first(shape.size() - 1),
             {rows == -1 ? shape.back() : rows, columns == -1 ? shape.back() : columns});
  TY_RETURN_IF_ERROR(CheckShape(full));
  TY_ASSIGN_OR_RETURN(const Tensor padding,
                      Broadcast(ctx.input("padding_value"), full, ctx.scratch()));
  return WithDiagonals(ctx, padding);
}
TY_REGISTER_OP(StatelessOp("MatrixDiagV3")
                   .Input("diagonal", "T")
                   .Input("k")
                   .Input("num_rows")
                   .Input("num_cols")
                   .Input("padding_value", "T")
                   .Output("output")
                   .Doc("Matrices of `padding_value` with this main diagonal, whose length a size "
                        "of -1 stands for. `k` must be 0."),
               Pure<MakeDiagonals, true>);

}  // namespace
}  // namespace tensoryard
