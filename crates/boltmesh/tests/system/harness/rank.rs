//! A rank's side: it joins, and then runs the tasks that arrive on standard input.
//!
//! A task is a closure that captures nothing. The test and its ranks are one executable, so its
//! distance from another function names it in both.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::ExitCode;

use boltmesh::{Config, ErrorKind, Group, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Makes this program a rank, and gives the seconds after which it dies even if its test has.
pub const LIFETIME_VARIABLE: &str = "SYSTEM_TEST_RANK_LIFETIME";
/// Makes a rank join with [`boltmesh::join`], whose group is dropped when `main` returns.
pub const OWNED_VARIABLE: &str = "SYSTEM_TEST_RANK_OWNS_GROUP";

pub type Task<A, R> = fn(&Group, A) -> Result<R>;
type Runner = unsafe fn(*const (), &Group, Value) -> Result<Value>;
pub type Reply = std::result::Result<Value, Fault>;

/// An error of the library's, as a rank saw it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    pub kind: ErrorKind,
    pub blamed: Option<usize>,
    pub text: String,
}

pub fn is_rank() -> bool {
    std::env::var_os(LIFETIME_VARIABLE).is_some()
}

pub fn serve() -> ExitCode {
    let lifetime = std::env::var(LIFETIME_VARIABLE).unwrap().parse().unwrap();
    // SAFETY: neither call touches memory.
    unsafe {
        libc::alarm(lifetime);
        // A shell starts background jobs with the first ignored, and `nohup` with the second.
        libc::signal(libc::SIGINT, libc::SIG_DFL);
        libc::signal(libc::SIGHUP, libc::SIG_DFL);
    }
    let world = match std::env::var_os(OWNED_VARIABLE) {
        Some(_) => Config::from_env().and_then(|config| boltmesh::join(&config)),
        None => boltmesh::init(),
    };
    reply(world.clone().map(|world| json!(world.size())));
    let Ok(world) = world else {
        return ExitCode::SUCCESS;
    };
    for line in std::io::stdin().lines() {
        let (runner, task, argument) = serde_json::from_str(&line.unwrap()).unwrap();
        let find = |distance| origin().wrapping_byte_add(distance);
        // SAFETY: `encode` measured both in this same executable, and they belong together.
        reply(unsafe {
            let runner = std::mem::transmute::<*const (), Runner>(find(runner));
            runner(find(task), &world, argument)
        });
    }
    ExitCode::SUCCESS
}

fn reply(result: Result<Value>) {
    let reply: Reply = result.map_err(|error| Fault {
        kind: error.kind(),
        blamed: error.rank(),
        text: error.to_string(),
    });
    println!("{}", json!(reply));
}

/// The line that makes a rank run `task`.
pub fn encode<A, R>(task: Task<A, R>, argument: &A) -> String
where
    A: Serialize + DeserializeOwned,
    R: Serialize,
{
    let distance = |function: *const ()| function.addr().wrapping_sub(origin().addr());
    let runner = run::<A, R> as Runner as *const ();
    let line = json!([distance(runner), distance(task as *const ()), argument]);
    format!("{line}\n")
}

fn origin() -> *const () {
    // A function may have several addresses; what a static holds has one.
    static ORIGIN: fn() -> bool = is_rank;
    *std::hint::black_box(&ORIGIN) as *const ()
}

/// # Safety
/// `task` is a `Task<A, R>`.
unsafe fn run<A: DeserializeOwned, R: Serialize>(
    task: *const (),
    world: &Group,
    argument: Value,
) -> Result<Value> {
    // SAFETY: passed on from the caller.
    let task = unsafe { std::mem::transmute::<*const (), Task<A, R>>(task) };
    task(world, serde_json::from_value(argument).unwrap()).map(|result| json!(result))
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

/// How often this thread has allocated.
pub fn allocations() -> u64 {
    ALLOCATIONS.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}
