// SPDX-License-Identifier: GPL-2.0

//! Hands a fuzz target to libFuzzer.
//!
//! `rgni_fuzzer TARGET [ARG]...` takes libFuzzer's arguments, and `rgni_fuzzer TARGET --seed
//! FOLDER` writes the inputs to start from.

use rgni_fuzz::{Target, TARGETS};
use std::ffi::{c_char, c_int, CString};
use std::path::Path;
use std::sync::OnceLock;

const SEEDS: u64 = 300;

static TARGET: OnceLock<&Target> = OnceLock::new();

extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *mut *mut c_char,
        run: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// A panic cannot leave this function, so it aborts, and libFuzzer saves the input.
///
/// # Safety
///
/// `bytes` is not null, and has `len` bytes that do not change during the call.
unsafe extern "C" fn run(bytes: *const u8, len: usize) -> c_int {
    // SAFETY: By the requirements.
    let input = unsafe { std::slice::from_raw_parts(bytes, len) };
    TARGET.get().expect("main has chosen one").run(input);
    0
}

fn main() -> std::io::Result<()> {
    let mut arguments = Vec::from_iter(std::env::args());
    let name = arguments.get(1).map_or("", String::as_str);
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        return Err(std::io::Error::other("the first argument is no target"));
    };
    arguments.remove(1);
    if let [_, option, folder] = &arguments[..] {
        if option == "--seed" {
            let write =
                |n: u64| std::fs::write(Path::new(folder).join(n.to_string()), target.seed(n));
            return (0..SEEDS).try_for_each(write);
        }
    }
    TARGET.get_or_init(|| target);
    let mut count = arguments.len() as c_int;
    let strings = arguments
        .into_iter()
        .map(|it| CString::new(it).expect("it was a C string"));
    let list = Vec::from_iter(strings.map(CString::into_raw).chain([std::ptr::null_mut()]));
    // SAFETY: The list has `count` strings and a null, and none of it is ever freed. libFuzzer
    // calls `run` with a fresh allocation that holds a copy of the input.
    std::process::exit(unsafe {
        LLVMFuzzerRunDriver(&mut count, &mut list.leak().as_mut_ptr(), run)
    })
}
