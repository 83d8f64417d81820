"""The loader: order, sharding, planning, prefetch and transfer."""
