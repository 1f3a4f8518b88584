//! The settings of the C library's allocator.

/// A block of this size or more gets pages of its own, which go back to the system when it is freed.
const MMAP_THRESHOLD_BYTES: i32 = 2 << 20;
/// How much free memory may stay at the top of an arena.
const TRIM_THRESHOLD_BYTES: i32 = 2 * MMAP_THRESHOLD_BYTES;

/// By default glibc raises both thresholds to fit the largest block that has been freed, up to 32
/// and 64 MiB. Each of its arenas would then keep the memory of a large reply that has been sent.
pub fn return_large_blocks_when_freed() {
    // SAFETY: `mallopt` takes the allocator's lock, and any value is valid or refused.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
    }
}
