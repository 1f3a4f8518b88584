//! The `inferrum` binary.

fn main() {
    // SAFETY: this is the only thread so far.
    #[allow(unsafe_code)]
    unsafe {
        inferrum_cuda::set_nccl_defaults();
    }
    inferrum::command::main()
}
