//! `bench --decode`: one token's all-reduces with no model, natively and through MLX.

use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use boltmesh::{DType, Op};
use boltmesh_cluster::text::count;
use boltmesh_cluster::{Diagnostic, Fence};
use boltmesh_hub::checkpoint::Checkpoint;
use boltmesh_launch::options::{Cluster, up_to};
use boltmesh_launch::python::Python;
use boltmesh_launch::{fence, launcher};
use boltmesh_output::table::{Table, time};
use boltmesh_output::{byte_size, diagnose, print, tell, usage};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::case::{Case, Collective};
use super::measure::{COMMAND, Length};
use super::report::{Figure, Report};

const RANK_PROGRAM: &str = include_str!("decode.py");

#[derive(clap::Args)]
#[group(id = "loop", requires = "decode", multiple = true)]
#[command(next_help_heading = "Decode")]
pub struct Options {
    /// Replay one token's all-reduces under tensor parallelism, with no model
    #[arg(long, conflicts_with_all = ["collective", "op", "sizes", "factor", "iterations", "seconds", "in_place", "svg", "simulate"])]
    pub decode: bool,
    /// Take their size and number from a config.json, a model's folder or a hub name
    #[arg(long, conflicts_with_all = ["hidden", "layers"])]
    model: Option<String>,
    /// The model's hidden size
    #[arg(long, value_name = "N", requires = "layers", value_parser = up_to(1 << 20))]
    hidden: Option<usize>,
    /// Its layers, each of which makes two all-reduces
    #[arg(long, value_name = "N", requires = "hidden", value_parser = up_to(1024))]
    layers: Option<usize>,
    /// Sequences decoded together
    #[arg(long, value_name = "N", default_value = "1", value_parser = up_to(1024))]
    batch: usize,
    /// Tokens to time
    #[arg(long, value_name = "N", default_value = "100", value_parser = up_to(100_000))]
    tokens: usize,
    /// Also run the loop through MLX, with its slow and its fast fence, unless --fast-sync is on or off
    #[arg(long)]
    mlx: bool,
    /// What MLX communicates with; several may be given
    #[arg(
        long,
        value_name = "NAME,..",
        value_delimiter = ',',
        default_value = "boltmesh",
        requires = "mlx"
    )]
    backend: Vec<Backend>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Backend {
    /// This library
    Boltmesh,
    /// MLX's own RDMA, on a full mesh
    Jaccl,
    /// The same on a ring of cables
    JacclRing,
    /// MLX's own TCP ring, on the network by which the hosts reach rank 0
    Ring,
    /// Open MPI, started by the mpirun on PATH
    Mpi,
}

impl Backend {
    fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().into())
            .unwrap_or_default()
    }
}

/// What rank 0 of the MLX loop reports.
#[derive(Deserialize)]
struct ThroughMlx {
    token_us: f64,
    token_p99_us: f64,
    /// The same token with its kernels alone.
    kernels_us: f64,
    device: String,
    fence: Fence,
    mlx: String,
}

#[derive(Serialize)]
struct Row {
    /// `native` or `mlx`.
    path: &'static str,
    backend: Backend,
    source: String,
    token_us: f64,
    token_p99_us: f64,
    kernels_us: Option<f64>,
    all_reduce_us: f64,
    /// Only on boltmesh is it known how much of an all-reduce is the library's.
    hand_off_us: Option<f64>,
    device: Option<String>,
    fence: Option<Fence>,
    mlx: Option<String>,
}

/// The loop to time.
struct Token {
    hidden: usize,
    all_reduces: usize,
    case: Case,
}

impl Options {
    fn token(&self, dtypes: &[DType], ranks: usize) -> Result<Token> {
        let by_hand =
            |cause: &str| Diagnostic::new(cause, "give --hidden and --layers in place of --model");
        let (hidden, all_reduces, usual) = match (&self.model, self.hidden.zip(self.layers)) {
            (Some(name), _) => {
                let model = Checkpoint::find(name)?.model(None);
                let model = model.map_err(|error| by_hand(&diagnose(&error, "").cause))?;
                let dtype = if model.element_bytes() == 4 {
                    DType::F32
                } else {
                    DType::BF16
                };
                (
                    model.hidden_size() as usize,
                    model.all_reduces_per_token() as usize,
                    dtype,
                )
            }
            (None, Some((hidden, layers))) => (hidden, 2 * layers, DType::BF16),
            (None, None) => return Err(usage("--decode needs --model, or --hidden and --layers")),
        };
        ensure!(all_reduces > 0, by_hand("this model makes no all-reduces"));
        let dtype = match dtypes {
            [] => usual,
            [dtype @ (DType::BF16 | DType::F16 | DType::F32)] => *dtype,
            _ => return Err(usage("--decode takes one --dtype: bf16, f16 or f32")),
        };
        let bytes = (hidden * self.batch * dtype.size_bytes()) as u64;
        Ok(Token {
            hidden,
            all_reduces,
            case: Case::new(Collective::AllReduce, dtype, Op::Sum, bytes, ranks, true),
        })
    }

    pub fn run(
        &self,
        cluster: &Cluster,
        dtypes: &[DType],
        python: &Python,
        as_json: bool,
    ) -> Result<ExitCode> {
        let ranks = cluster.hosts.len();
        if ranks < 2 {
            return Err(usage("--decode needs two ranks or more"));
        }
        let token = self.token(dtypes, ranks)?;
        let backends = if self.mlx { &self.backend[..] } else { &[] };
        let is_jaccl = |backend| matches!(backend, &Backend::Jaccl | &Backend::JacclRing);
        if !cluster.uses_rdma() && backends.iter().any(is_jaccl) {
            return Err(usage(
                "JACCL runs only on Thunderbolt cables; give a --hostfile that names them",
            ));
        }

        let mut native = Report::new(&cluster.matrix);
        let length = Length::Bursts {
            count: self.tokens,
            calls: token.all_reduces,
        };
        let code = launcher::exchange(
            cluster,
            COMMAND,
            &([token.case], length),
            |figure: Figure| {
                native.figures.push(figure);
                Ok(())
            },
        )?;
        let (0, Some(figure)) = (code, native.figures.first()) else {
            return Ok(code.max(1).into());
        };
        let each = |us: f64| us / token.all_reduces as f64;
        let mut rows = vec![Row {
            path: "native",
            backend: Backend::Boltmesh,
            source: figure.source.clone(),
            token_us: figure.median_us,
            token_p99_us: figure.p99_us,
            kernels_us: None,
            all_reduce_us: each(figure.median_us),
            hand_off_us: None,
            device: None,
            fence: None,
            mlx: None,
        }];
        let (stop, mut failed) = (launcher::stop_signal()?, Vec::new());
        // The fast fence comes last, so that a GPU that it hangs has spoilt no other figure.
        let mut passes = vec![cluster.clone()];
        if fence::fixed_value(&cluster.env).is_none() {
            let mut fast = cluster.clone();
            fast.env.push((fence::VARIABLE.into(), "1".into()));
            passes.push(fast);
        }
        let each_backend = |pass| backends.iter().map(move |&backend| (pass, backend));
        for (pass, backend) in passes.iter().flat_map(each_backend) {
            if failed.contains(&backend) {
                continue;
            }
            let timed = self.through_mlx(pass, &token, backend, python);
            if let Some(code) = stop() {
                return Ok(code.into());
            }
            let Ok(timed) = timed.inspect_err(|error| tell(format_args!("error: {error:#}")))
            else {
                failed.push(backend);
                continue;
            };
            let all_reduce_us = each(timed.token_us - timed.kernels_us);
            rows.push(Row {
                path: "mlx",
                backend,
                source: match backend {
                    Backend::Boltmesh => figure.source.clone(),
                    Backend::Jaccl | Backend::JacclRing => "rdma".into(),
                    Backend::Ring => "tcp".into(),
                    Backend::Mpi => "mpi".into(),
                },
                token_us: timed.token_us,
                token_p99_us: timed.token_p99_us,
                kernels_us: Some(timed.kernels_us),
                all_reduce_us,
                hand_off_us: (backend == Backend::Boltmesh)
                    .then(|| all_reduce_us - each(figure.median_us)),
                device: Some(timed.device),
                fence: Some(timed.fence),
                mlx: Some(timed.mlx),
            });
        }
        let is_second_pass = |row: &&Row| passes.len() > 1 && row.fence == Some(Fence::Fast);
        let (fast_fence_loops, loops): (Vec<_>, Vec<_>) = rows.iter().partition(is_second_pass);
        let report = json!({
            "version": 1, "ranks": ranks, "hidden": token.hidden, "batch": self.batch, "dtype": token.case.dtype.to_string(),
            "bytes": token.case.bytes(), "all_reduces_per_token": token.all_reduces, "tokens": self.tokens,
            "loops": loops, "fast_fence_loops": fast_fence_loops, "failed": failed,
        });
        print(match as_json {
            true => format!("{report:#}\n"),
            false => text(&token, &rows, &native),
        })?;
        Ok(u8::from(!failed.is_empty()).into())
    }

    fn through_mlx(
        &self,
        cluster: &Cluster,
        token: &Token,
        backend: Backend,
        python: &Python,
    ) -> Result<ThroughMlx> {
        let request = json!({
            "backend": backend, "ranks": cluster.hosts.len(), "tokens": self.tokens, "elements": token.case.count,
            "dtype": token.case.dtype.to_string(), "all_reduces": token.all_reduces,
        });
        let mut timed = None;
        let succeeded = if backend == Backend::Mpi {
            let output = mpirun(cluster)
                .arg(python.name())
                .args(Python::arguments(RANK_PROGRAM, &request)?)
                .output();
            let next = "install Open MPI, or leave mpi out of --backend";
            let output = output.context(Diagnostic::new("cannot run mpirun", next))?;
            for line in String::from_utf8_lossy(&output.stdout).lines() {
                timed = Python::report(line)?.or(timed);
            }
            output.status.success()
        } else {
            let mut cluster = cluster.clone();
            if backend != Backend::Boltmesh {
                // No virtual device is made for a back end that would not use it.
                cluster.link = None;
            }
            let outcome = python.run(&cluster, (RANK_PROGRAM, &request), |report| {
                timed = Some(report);
                Ok(())
            })?;
            outcome.code == 0
        };
        timed.filter(|_| succeeded).with_context(|| {
            format!(
                "the loop through MLX on {} failed, as told above",
                backend.name()
            )
        })
    }
}

fn mpirun(cluster: &Cluster) -> Command {
    let mut command = Command::new("mpirun");
    command.args([
        "--oversubscribe",
        "--bind-to",
        "none",
        "-np",
        &cluster.hosts.len().to_string(),
    ]);
    if cluster.hosts.iter().any(Option::is_some) {
        let names = cluster
            .hosts
            .iter()
            .map(|host| host.as_ref().map_or("localhost", |host| &host.ssh));
        command.args(["--host", &names.collect::<Vec<_>>().join(",")]);
    }
    for (name, value) in &cluster.env {
        command.env(name, value).arg("-x").arg(name);
    }
    command
        .arg("--")
        .stdin(Stdio::null())
        .stderr(Stdio::inherit());
    command
}

fn text(token: &Token, rows: &[Row], native: &Report) -> String {
    let table = Table::new(rows.iter().map(|row| {
        let name = match &row.device {
            None => "native".into(),
            Some(device) => format!("MLX ({device}) on {}", row.backend.name()),
        };
        let kernels = row.kernels_us.map(time).unwrap_or_default();
        [
            ("<loop", name),
            ("<fence", row.fence.map_or("", Fence::name).into()),
            ("token p50", time(row.token_us)),
            ("token p99", time(row.token_p99_us)),
            ("kernels alone", kernels),
            ("all-reduce", time(row.all_reduce_us)),
            ("<source", row.source.clone()),
        ]
    }));
    let mut text = format!(
        "{} of {} {} a token, {}\n{}",
        count(token.all_reduces, "all-reduce"),
        byte_size(token.case.bytes()),
        token.case.dtype,
        native.cluster(),
        table.text()
    );
    if rows.iter().any(|row| row.fence.is_some()) {
        text.push('\n');
    }
    for (us, fence) in rows.iter().filter_map(|row| row.hand_off_us.zip(row.fence)) {
        let (fence, in_all) = (fence.name(), time(us * token.all_reduces as f64));
        text += &match us > 0.0 {
            true => format!(
                "With the {fence} fence, MLX adds {} to each all-reduce, and {in_all} to a token.\n",
                time(us)
            ),
            false => {
                format!("With the {fence} fence, what MLX adds is lost in the noise of this run.\n")
            }
        };
    }
    if rows.iter().any(|row| row.device.as_deref() == Some("cpu")) {
        text += "MLX ran on the CPU, so these figures hold no hand-off to a GPU, and the fence changes nothing.\n";
    }
    text + &native.footer()
}
