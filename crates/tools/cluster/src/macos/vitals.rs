//! How much of a Mac's memory is wired, how busy its GPU is, and which of its ports are down.

use super::{Answers, IBV_DEVINFO, MEMORY, WIRED_LIMIT, framed, rdma};

const PAGES: &str = "vm_stat";
const GPU: &str = "ioreg -r -d 1 -w 0 -c IOAccelerator";

/// An absent value means that its program was missing or failed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vitals {
    /// Its RAM.
    pub memory_bytes: Option<u64>,
    /// How much of that is wired now.
    pub wired_bytes: Option<u64>,
    /// How busy the GPU is now.
    pub gpu_percent: Option<u32>,
    /// The RDMA devices that have no link.
    pub down: Vec<String>,
    wired_limit_mib: Option<u64>,
}

impl Vitals {
    /// The POSIX shell script whose output [`Self::parse`] reads. It changes nothing.
    pub fn script() -> String {
        let commands = [MEMORY, WIRED_LIMIT, PAGES, GPU, IBV_DEVINFO];
        commands.map(|command| framed(command, command)).concat()
    }

    /// Reads the output of [`Self::script`].
    pub fn parse(output: &str) -> Self {
        let answers = Answers::split(output);
        let after = |title, label: &str| -> Option<u64> {
            let rest = answers.of(title)?.split_once(label)?.1.trim_start();
            rest.split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        let wired = after(PAGES, "Pages wired down:").zip(after(PAGES, "page size of"));
        let devices = rdma::devices(answers.of(IBV_DEVINFO).unwrap_or_default());
        let down = devices.into_iter().filter(|it| it.state == "PORT_DOWN");
        Self {
            down: down.map(|device| device.name).collect(),
            memory_bytes: answers.number(MEMORY).filter(|&bytes| bytes > 0),
            wired_bytes: wired.and_then(|(pages, size)| pages.checked_mul(size)),
            gpu_percent: after(GPU, "\"Device Utilization %\"=").and_then(|it| it.try_into().ok()),
            wired_limit_mib: answers.number(WIRED_LIMIT),
        }
    }

    /// The most that the GPU may wire. By default that is about three quarters of RAM.
    pub fn wired_limit_bytes(&self) -> Option<u64> {
        match self.wired_limit_mib? {
            0 => Some(self.memory_bytes? / 4 * 3),
            mib => mib.checked_mul(1 << 20),
        }
    }
}
