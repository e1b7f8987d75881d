// Tiles in the registers of a warp, for C += A B on the tensor cores. A fragment's type says how its elements lie
// across the lanes, so kernels speak of rows and columns, and a product checks the shapes and types of its operands.
//
// All three types are made of 8x8 blocks in which lane 4 g + t has the t-th register's worth of line g. A line is a row
// of A or C, or a column of B. A register's worth is two 16-bit or four 8-bit operands, or two adjacent sums.
#pragma once

#include <array>
#include <functional>

#include "base/error.h"
#include "gpu/lang/async.h"
#include "gpu/lang/warp.h"

namespace bitmill::gpu {

constexpr int kFragmentRows = 16;   // of A and C
constexpr int kFragmentDepth = 16;  // the values of k in a product of 16-bit operands; bytes have twice as many

/// Where a lane stands in each 8x8 block.
struct FragmentLane {
  explicit FragmentLane(U32 lane) : line(lane / 4), quarter(lane % 4) {}

  /// The row and the column of C from which the lane's `Cell`s count.
  [[nodiscard]] U32 row() const { return line; }
  [[nodiscard]] U32 column() const { return quarter * 2; }
  /// The lane that has this quarter of this line.
  static U32 at(U32 line, U32 quarter = 0) { return line * 4 + quarter; }

  U32 line;     // g
  U32 quarter;  // t
};

/// The lanes that share a row of C, and those that share a column.
constexpr Lanes kLanesOfRow{.count = 4};
constexpr Lanes kLanesOfColumn{.count = 8, .stride = 4};

/// One of a lane's elements of C, as an offset from its first: row 0 or 8, and column 0, 1, 8, 9, 16 and so on.
struct Cell {
  int row = 0;
  int column = 0;
};
inline constexpr std::array kCellRows{0, 8};

/// 16 rows by one product's depth.
class FragmentA {
 public:
  /// Rows g and g + 8 in the first half of k, then the same in the second.
  explicit FragmentA(Vals<uint32_t> registers, ir::MmaKind kind = ir::MmaKind::f16, Where where = Where::current());

  [[nodiscard]] const Vals<uint32_t>& registers() const { return registers_; }
  [[nodiscard]] ir::MmaKind kind() const { return kind_; }

 private:
  Vals<uint32_t> registers_;
  ir::MmaKind kind_;
};

/// One product's depth by a multiple of 8 columns.
class FragmentB {
 public:
  /// For each 8 columns: column g in the first half of k, then in the second.
  explicit FragmentB(Vals<uint32_t> registers, ir::MmaKind kind = ir::MmaKind::f16, Where where = Where::current());

  [[nodiscard]] int columns() const { return 4 * static_cast<int>(registers_.size()); }
  [[nodiscard]] const Vals<uint32_t>& registers() const { return registers_; }
  [[nodiscard]] ir::MmaKind kind() const { return kind_; }

 private:
  Vals<uint32_t> registers_;
  ir::MmaKind kind_;
};

/// What sums share, whether they are values or variables: 16 rows by a multiple of 8 columns.
template <class Self, class Item>
class SumsLayout {
 public:
  [[nodiscard]] int columns() const { return 2 * static_cast<int>(registers_.size()); }
  /// In the order of `cells()`. Memory that the same lane reads back needs no other.
  [[nodiscard]] const std::vector<Item>& registers() const { return registers_; }

  [[nodiscard]] std::vector<Cell> cells() const {
    std::vector<Cell> all;
    for (int i = 0; i < std::ssize(registers_); ++i) all.push_back({i / 2 % 2 * 8, i / 4 * 8 + i % 2});
    return all;
  }
  /// The columns of the cells, in order.
  [[nodiscard]] std::vector<int> cell_columns() const {
    std::vector<int> all;
    for (int i = 0; i < columns() / 4; ++i) all.push_back(i / 2 * 8 + i % 2);
    return all;
  }

  const Item& operator[](Cell cell) const { return registers_[index_of(cell)]; }
  /// The lane's part of row 0 or 8.
  [[nodiscard]] std::vector<Item> row(int offset) const {
    std::vector<Item> items;
    for (const int column : cell_columns()) items.push_back((*this)[{offset, column}]);
    return items;
  }
  /// Both are multiples of 8.
  [[nodiscard]] Self column_range(int first, int count) const {
    invariant(first % 8 == 0 && first + count <= columns(), "these columns are not whole blocks of the fragment");
    return Self(slice(registers_, first / 2, count / 2));
  }

 protected:
  [[nodiscard]] size_t index_of(Cell cell) const {
    invariant((cell.row == 0 || cell.row == 8) && cell.column % 8 < 2 && cell.column < columns(),
              "a lane has no such cell");
    return cell.column / 8 * 4 + cell.row / 4 + cell.column % 8;
  }

  std::vector<Item> registers_;

 private:
  friend Self;
  explicit SumsLayout(std::vector<Item> registers) : registers_(std::move(registers)) {
    invariant(registers_.size() % 4 == 0, "a fragment of sums has a multiple of 8 columns");
  }
};

template <class T = float>
class FragmentC : public SumsLayout<FragmentC<T>, Val<T>> {
  using Layout = SumsLayout<FragmentC<T>, Val<T>>;

 public:
  explicit FragmentC(Vals<T> registers) : Layout(std::move(registers)) {}
  static FragmentC zeros(int columns) { return FragmentC(Vals<T>(columns / 2)); }

  using Layout::operator[];
  Val<T>& operator[](Cell cell) { return this->registers_[this->index_of(cell)]; }
  /// Replaces the columns from `first` on.
  void place(int first, const FragmentC& part) {
    for (const Cell cell : part.cells()) (*this)[{cell.row, first + cell.column}] = part[cell];
  }
  /// With `change(cell, value)` in place of each value.
  template <class Change>
  [[nodiscard]] FragmentC map(const Change& change) const {
    FragmentC result = *this;
    for (const Cell cell : this->cells()) result[cell] = change(cell, (*this)[cell]);
    return result;
  }
};

/// Sums that outlive a turn of a loop, or that wgmma works on. Copies and column ranges name the same variables.
class VarFragmentC : public SumsLayout<VarFragmentC, Var<float>> {
 public:
  explicit VarFragmentC(Vars<float> registers) : SumsLayout(std::move(registers)) {}
  /// Zeros.
  VarFragmentC(KernelBuilder& k, int columns) : SumsLayout(k.variables<float>(columns / 2)) {}
  VarFragmentC(KernelBuilder& k, const FragmentC<>& initial);

  FragmentC<> operator*() const { return FragmentC<>(read(registers_)); }
  void set(const FragmentC<>& values) const { assign(registers_, values.registers()); }
};

/// c + a b, in f32 for 16-bit operands and in s32 for bytes.
FragmentC<> mma(const FragmentA& a, const FragmentB& b, const FragmentC<>& c, Where where = Where::current());
FragmentC<int32_t> mma(const FragmentA& a, const FragmentB& b, const FragmentC<int32_t>& c,
                       Where where = Where::current());
/// The same as `wgmma` on registers. `b` has the type of `a`, and as many columns as `sums`.
void wgmma(const VarFragmentC& sums, const FragmentA& a, const SwizzledTile& b, Bool accumulate = true,
           Where where = Where::current());

// Sums become the next product's operand where they are, without a shuffle.

/// Rounded to 16 bits, an A for each 16 columns.
std::vector<FragmentA> to_a(const FragmentC<>& c, ir::MmaKind kind = ir::MmaKind::f16);
/// The transpose of the eight rows from `row` on, of 16 columns, rounded to 16 bits.
FragmentB transposed_to_b(const FragmentC<>& c, int row = 0, ir::MmaKind kind = ir::MmaKind::f16);
/// The elements of a 16-bit A.
FragmentC<> to_c(const FragmentA& a);

/// Which index of an operand runs along a line of shared memory: k, or the other one.
enum class Major { k, mn };

/// The address of a tile's element in shared memory. `column` is a multiple of 8, and those eight are adjacent.
using TileAddress = std::function<Bytes(U32 line, U32 column)>;

// These load 16-bit elements with one ldmatrix.

/// From 16 lines of 16.
FragmentA load_a(U32 lane, Major major, const TileAddress& at, ir::MmaKind kind = ir::MmaKind::f16,
                 Where where = Where::current());
/// 16 columns, from 16 lines of 16.
FragmentB load_b(U32 lane, Major major, const TileAddress& at, ir::MmaKind kind = ir::MmaKind::f16,
                 Where where = Where::current());
/// 8 columns for each of two products, from 8 lines of 32 values of k.
std::array<FragmentB, 2> load_two_b(U32 lane, const TileAddress& at, ir::MmaKind kind = ir::MmaKind::f16,
                                    Where where = Where::current());

}  // namespace bitmill::gpu
