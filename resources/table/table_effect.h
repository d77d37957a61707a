// Private to Table.
#pragma once

#include <memory>
#include <utility>

#include "resources/table/table.h"

namespace tensoryard {

struct Table::TableEffect final : Effect {
  // The numbers are stored.
  enum Type : uint32_t { kUpsert = 1, kErase = 2, kReplace = 3 };

  TableEffect(Type type, Rows rows, std::unique_ptr<RowStore> store = nullptr)
      : type(type), rows(std::move(rows)), store(std::move(store)) {
    only_removes = type == kErase;
  }

  Type type;
  Rows rows;                        // kErase has only keys.
  std::unique_ptr<RowStore> store;  // For kReplace: `rows`, ready to be swapped in.
};

}  // namespace tensoryard
