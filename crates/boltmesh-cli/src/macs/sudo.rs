//! Finds out, before anything is changed, how to become root on each Mac.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::mem::MaybeUninit;

use boltmesh_cluster::text::{list, printable};
use boltmesh_cluster::{Finding, setup};
use boltmesh_launch::ssh::{Reply, Status};

use super::survey::Survey;

const MAX_TRIES_A_MAC: usize = 3;

/// For each rank where sudo is known to work, the password that it needs, if any.
#[derive(Default)]
pub struct Sudo(HashMap<usize, Option<String>>);

impl Sudo {
    pub fn password(&self, rank: usize) -> Option<&str> {
        self.0.get(&rank)?.as_deref()
    }

    /// Makes sure of these ranks, asking for passwords if there is a terminal.
    pub fn unlock(&mut self, survey: &Survey, mut ranks: Vec<usize>) -> Result<(), Box<Finding>> {
        ranks.retain(|rank| !self.0.contains_key(rank));
        let mut refused = self.attempt(survey, &ranks, None)?;
        // The Macs of a cluster often share a password, so the first question is about all of them.
        if refused.len() > 1 && io::stdin().is_terminal() {
            let ranks: Vec<usize> = refused.iter().map(|&(rank, _)| rank).collect();
            if let Some(password) = ask_password(survey, &ranks) {
                refused = self.attempt(survey, &ranks, Some(password))?;
            }
        }
        for &(rank, _) in refused.iter().filter(|_| io::stdin().is_terminal()) {
            for password in (0..MAX_TRIES_A_MAC).map_while(|_| ask_password(survey, &[rank])) {
                if self.attempt(survey, &[rank], Some(password))?.is_empty() {
                    break;
                }
            }
        }
        refused.retain(|(rank, _)| !self.0.contains_key(rank));
        let Some((_, reply)) = refused.first() else {
            return Ok(());
        };
        let names = refused.iter().map(|&(rank, _)| survey.names[rank].as_str());
        let cause = format!(
            "sudo needs a password on {}, or does not admit this user ({})",
            list(names.clone()),
            reply.complaint()
        );
        let next = "run this in a terminal and give an administrator's password, or run the \
             commands above on each Mac";
        Err(Box::new(
            names.fold(Finding::error("sudo", cause, next), Finding::on),
        ))
    }

    /// Tries one password on these ranks, and returns those that refuse it.
    fn attempt(
        &mut self,
        survey: &Survey,
        ranks: &[usize],
        password: Option<String>,
    ) -> Result<Vec<(usize, Reply)>, Box<Finding>> {
        let script = setup::sudo_test_script(password.as_deref());

        let mut refused = Vec::new();
        for (rank, reply) in survey.run(ranks, |_| script.clone()) {
            match reply.status {
                Status::Exited(0) => _ = self.0.insert(rank, password.clone()),
                Status::Exited(_) => refused.push((rank, reply)),
                _ => return Err(Box::new(reply.unreachable(&survey.names[rank]))),
            }
        }
        Ok(refused)
    }
}

/// Reads a line from the terminal without echo. An empty one means that the person gave up.
fn ask_password(survey: &Survey, ranks: &[usize]) -> Option<String> {
    let mut saved = MaybeUninit::<libc::termios>::uninit();
    // SAFETY: the pointer is to room for one termios, which is read only if tcgetattr filled it.
    let saved = unsafe {
        (libc::tcgetattr(libc::STDIN_FILENO, saved.as_mut_ptr()) == 0).then(|| saved.assume_init())
    }?;
    let set = |modes: &libc::termios| {
        // SAFETY: tcsetattr only reads the termios, a copy of one that the system gave us.
        unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, modes) == 0 }
    };
    let mut silent = saved;
    silent.c_lflag &= !libc::ECHO;
    if !set(&silent) {
        return None;
    }
    eprint!(
        "Password for sudo on {}: ",
        printable(&list(ranks.iter().map(|&rank| &survey.names[rank])))
    );
    let line = io::stdin().lines().next();
    set(&saved);
    eprintln!();
    line?.ok().filter(|password| !password.is_empty())
}
