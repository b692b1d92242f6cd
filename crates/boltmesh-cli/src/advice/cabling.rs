//! `boltmesh cabling`.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use boltmesh_cluster::macos::Mac;
use boltmesh_cluster::text::count;
use boltmesh_cluster::{Cable, Cluster, End, MAX_RANKS, draw};
use boltmesh_launch::topology::name_ports;
use boltmesh_output::files::Destination;
use boltmesh_output::table::figure;
use boltmesh_output::{byte_size, diagnose, print, usage};
use boltmesh_reduce::DType;
use boltmesh_schedule::{Collective, Costs, Graph};
use boltmesh_simulator::Workload;
use boltmesh_sizing::cabling::{Stock, Times, cable_count, ports_used};
use boltmesh_sizing::replay;
use clap::value_parser;
use serde_json::{Value, json};

use super::for_each_mac;

use crate::macs::report::Page;

/// One token of a model with a hidden size of 8192.
const SMALL_BYTES: usize = 16 << 10;
/// A prefill step of 512 such tokens.
const LARGE_BYTES: usize = 8 << 20;
/// The whole simulator takes about 40 MB a Mac, so more Macs only have their programs replayed.
const MOST_SIMULATED_MACS: usize = 8;
/// A wider picture would wrap in most terminals.
const MAX_PICTURE_COLUMNS: usize = 100;

/// Choose which cables to buy, and where they go
#[derive(clap::Args)]
#[command(after_help = "Examples:
  boltmesh cabling --nodes 8 --ports 5 --svg cables.svg
  boltmesh cabling --nodes 5 --ports 5 --budget 7
  boltmesh cabling --ports 5,5,3,3")]
pub struct Args {
    /// How many Macs there are [default: as many as --ports lists]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(2..=MAX_RANKS as i64))]
    nodes: Option<u16>,
    /// Free Thunderbolt 5 ports: one number for all Macs, or one for each
    #[arg(long, value_name = "P,...", required = true, value_delimiter = ',', value_parser = value_parser!(u16).range(1..=16))]
    ports: Vec<u16>,
    /// The most cables to buy [default: as many as help]
    #[arg(long, value_name = "CABLES")]
    budget: Option<usize>,
    /// Write a picture to this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write the graph as a device matrix, for `--link virtual --topology FILE`
    #[arg(long, value_name = "FILE")]
    output_topology: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// A graph with its simulated times.
struct Layout {
    name: &'static str,
    graph: Graph,
    times: Times,
    /// What it needs more of, if it cannot be built.
    lacks: Option<&'static str>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let macs = self.nodes.map_or(self.ports.len(), usize::from);
        if macs < 2 {
            return Err(usage("say how many Macs there are, with --nodes N"));
        }
        let ports = for_each_mac("--ports", &self.ports, macs)?;
        let ports: Vec<_> = ports.into_iter().flatten().map(usize::from).collect();
        let stock = Stock::new(ports.clone(), self.budget)?;
        let unlimited = Stock::new(ports.clone(), None)?;

        let mut simulator = Simulator::default();
        let best = stock.best(|graph| simulator.times(graph))?;
        let cluster = plug(&best, &ports);
        let mut layouts = Vec::new();
        for (name, graph) in [
            ("best", best),
            ("mesh", Graph::mesh(macs, 1)),
            ("ring", Graph::ring(macs, 1)),
        ] {
            let lacks = match unlimited.allows(&graph) {
                true => (!stock.allows(&graph)).then_some("cables"),
                false => Some("ports"),
            };
            layouts.push(Layout {
                name,
                times: simulator.times(&graph)?,
                graph,
                lacks,
            });
        }

        if let Some(path) = &self.svg {
            save(path, &draw::svg(&cluster))?;
        }
        if let Some(path) = &self.output_topology {
            save(path, &name_ports(&layouts[0].graph)?.to_json())?;
        }
        match self.json {
            true => print(format!("{:#}\n", report(&cluster, &layouts))),
            false => page(&cluster, &layouts).print(),
        }
    }
}

fn save(path: &Path, text: &str) -> Result<()> {
    let written = Destination::check(path).and_then(|file| file.write(text));
    written.map_err(|error| diagnose(&error, "name a file").into())
}

/// Times each graph once.
#[derive(Default)]
struct Simulator {
    timed: Vec<(Graph, Times)>,
}

impl Simulator {
    fn times(&mut self, graph: &Graph) -> Result<Times> {
        if let Some((_, times)) = self.timed.iter().find(|(known, _)| known == graph) {
            return Ok(*times);
        }
        let all_reduce_us = |bytes: usize| {
            if graph.ranks() > MOST_SIMULATED_MACS {
                return Ok(replay::all_reduce_us(graph, bytes as u64));
            }
            let workload = Workload::Collective(Collective::AllReduce);
            let timing =
                boltmesh_simulator::time(graph, Costs::CABLE, workload, DType::BF16, bytes / 2);
            timing.map(|timing| timing.time_ns as f64 / 1e3)
        };
        let times = Times {
            small_us: all_reduce_us(SMALL_BYTES)?,
            large_us: all_reduce_us(LARGE_BYTES)?,
        };
        self.timed.push((graph.clone(), times));
        Ok(times)
    }
}

/// Gives each cable the first free port at both of its ends.
fn plug(graph: &Graph, ports: &[usize]) -> Cluster {
    let mut used = vec![0; graph.ranks()];
    let mut end = |rank: usize| {
        used[rank] += 1;
        End {
            rank,
            port: used[rank],
            interface: format!("p{}", used[rank]),
        }
    };
    let mut cables = Vec::new();
    for i in 0..graph.ranks() {
        for j in i + 1..graph.ranks() {
            for _ in 0..graph.cables(i, j) {
                cables.push(Cable {
                    ends: [end(i), end(j)],
                    speed_gbps: Some(80),
                    via: None,
                });
            }
        }
    }
    let mac = |rank: usize| Mac {
        answered: true,
        model: format!("{} of {}", used[rank], count(ports[rank], "port")),
        ..Mac::silent(&format!("Mac {rank}"))
    };
    Cluster {
        macs: (0..graph.ranks()).map(mac).collect(),
        cables,
        findings: Vec::new(),
    }
}

impl Layout {
    fn most_ports(&self) -> usize {
        ports_used(&self.graph).into_iter().max().unwrap_or(0)
    }

    /// The message's size over its time.
    fn gb_s(&self) -> f64 {
        LARGE_BYTES as f64 / self.times.large_us / 1e3
    }
}

fn report(cluster: &Cluster, layouts: &[Layout]) -> Value {
    let ends = |cable: &Cable| json!({"ends": cable.ends.each_ref().map(|end| json!({"rank": end.rank, "port": end.port}))});
    let layout = |layout: &Layout| {
        json!({
            "name": layout.name,
            "cables": cable_count(&layout.graph),
            "ports": layout.most_ports(),
            "hops": layout.graph.diameter(),
            "latency_us": layout.times.small_us,
            "algbw_gb_s": layout.gb_s(),
            "possible": layout.lacks.is_none(),
        })
    };
    json!({
        "version": 1,
        "nodes": cluster.macs.len(),
        "cable_count": cluster.cables.len(),
        "cables": cluster.cables.iter().map(ends).collect::<Vec<_>>(),
        "source": "simulated",
        "latency_bytes": SMALL_BYTES,
        "bandwidth_bytes": LARGE_BYTES,
        "layouts": layouts.iter().map(layout).collect::<Vec<_>>(),
    })
}

fn page(cluster: &Cluster, layouts: &[Layout]) -> Page {
    let mut page = Page::for_stream(&io::stdout());
    let cables = count(cluster.cables.len(), "Thunderbolt 5 cable");
    page.line(&format!("Buy {cables} for {} Macs.", cluster.macs.len()));
    page.gap();
    page.line("All-reduce, simulated:");
    let [small, large] = [SMALL_BYTES, LARGE_BYTES].map(|bytes| byte_size(bytes as u64));
    page.table(layouts.iter().map(|layout| {
        let lack = layout.lacks.map(|what| format!("needs more {what}"));
        [
            ("", layout.name.to_owned()),
            ("cables", cable_count(&layout.graph).to_string()),
            ("ports", layout.most_ports().to_string()),
            ("hops", layout.graph.diameter().to_string()),
            (&*small, format!("{} us", figure(layout.times.small_us))),
            (&*large, format!("{} GB/s", figure(layout.gb_s()))),
            ("", lack.unwrap_or_default()),
        ]
    }));
    page.table((1_usize..).zip(&cluster.cables).map(|(number, cable)| {
        let end = |end: &End| format!("{} port {}", cluster.macs[end.rank].name, end.port);
        let [from, to] = cable.ends.each_ref().map(end);
        [("cable", number.to_string()), ("from", from), ("to", to)]
    }));
    let picture = draw::terminal(cluster);
    if picture
        .lines()
        .all(|line| line.chars().count() <= MAX_PICTURE_COLUMNS)
    {
        picture.lines().for_each(|line| page.line(line));
    } else {
        page.line("The picture is too wide for a terminal; --svg FILE writes it.");
    }
    page.gap();
    page.line(
        "A model may need fewer Macs: boltmesh plan says how many, and only those need cables.",
    );
    page.line("Any free port will do: boltmesh discover finds where the cables went.");
    page
}
