use boltmesh_schedule::Graph;
use boltmesh_sizing::{Measured, Risk};

use super::*;

const SLOW: Job = Job {
    fast_sync: Some(FastSync::Off),
    ..JOB
};

fn chosen(plan: &Plan) -> (Strategy, usize) {
    let option = &plan.options[plan.recommendation.as_ref().unwrap().option];
    (option.strategy, option.nodes)
}

#[test]
fn with_the_slow_fence_a_small_model_gets_one_mac_a_large_one_all_and_a_huge_one_none() {
    assert_eq!(
        chosen(&plan(&small(), &[512; 4], SLOW)),
        (Strategy::Single, 1)
    );
    assert_eq!(
        chosen(&plan(&large(), &[512; 4], SLOW)),
        (Strategy::Tensor, 4)
    );
    assert_eq!(plan(&large(), &[64; 2], SLOW).recommendation, None);
}

#[test]
fn a_split_that_cannot_be_made_says_why() {
    let shallow = plan(
        &with(small(), json!({"num_hidden_layers": 2})),
        &[512; 4],
        JOB,
    );
    let refused = shallow.options.iter().filter(|option| !option.valid);
    let reasons: Vec<_> = refused.map(|option| option.reasons.join("; ")).collect();
    assert_eq!(
        reasons,
        [
            "2 layers are too few for 3 stages",
            "2 layers are too few for 4 stages"
        ]
    );
    let narrow =
        json!({"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1});
    let narrow = plan(&with(small(), narrow), &[512; 2], JOB);
    assert!(option(&narrow, Strategy::Tensor, 2).reasons[0].contains("wide enough"));
}

#[test]
fn equal_macs_of_any_number_hold_equal_parts_without_flags() {
    let plan = plan(&large(), &[512; 7], JOB);
    let splits = plan.options.iter().filter(|option| option.nodes == 6);
    let splits: Vec<_> = splits.map(|option| option.split.as_str()).collect();
    assert_eq!(splits, ["tensor", "3x2", "2x3", "pipeline"]);
    let whole = plan.options[0].shares[0].memory.weights_bytes as f64;
    for option in &plan.options {
        assert!(option.valid && !option.uneven && option.run_shares.is_none());
        for share in &option.shares {
            let part = share.memory.weights_bytes as f64 * option.nodes as f64 / whole;
            assert!((0.97..1.08).contains(&part), "{}: {part}", option.name());
        }
    }
}

#[test]
fn the_longest_context_fits_and_one_token_more_does_not() {
    let single = |context| {
        plan(&small(), &[16], Job { context, ..JOB })
            .options
            .remove(0)
    };
    let longest = single(1).max_context;
    assert!(single(longest).fits && !single(longest + 1).fits);
    assert_eq!(plan(&small(), &[512], JOB).options[0].max_context, 131072);
}

#[test]
fn unequal_memory_gives_unequal_shares() {
    let plan = plan(&large(), &[96, 256], JOB);
    for strategy in [Strategy::Tensor, Strategy::Pipeline] {
        let option = option(&plan, strategy, 2);
        let [less, more] = [0, 1].map(|rank| option.shares[rank].memory.weights_bytes);
        assert!(option.fits && option.uneven && more > 2 * less);
    }
}

fn mixed(chips: [&str; 2], job: Job) -> Plan {
    let macs = chips.map(|chip| Mac::new(Chip::named(chip).unwrap(), 256 * GIB));
    let model = read(&large(), Some(4)).unwrap();
    Plan::new(&model, &Cluster::mesh(macs.into()), &job, None).unwrap()
}

#[test]
fn a_faster_mac_gets_more_and_shares_are_given_only_if_the_loader_cannot_know() {
    let known = mixed(["m4-pro", "m4-max"], JOB);
    let tensor = option(&known, Strategy::Tensor, 2);
    let [less, more] = [0, 1].map(|rank| tensor.shares[rank].memory.weights_bytes as f64);
    assert!((1.95..2.05).contains(&(more / less)) && tensor.run_shares.is_none());
    let filled = &option(&known, Strategy::Pipeline, 2).shares[1];
    let free = filled.wired_limit_bytes - filled.memory.total_bytes();
    assert!(free < filled.memory.weights_bytes / filled.layers as u64);

    let custom = mixed(["custom:600:9", "custom:200:9"], JOB);
    assert_eq!(
        option(&custom, Strategy::Tensor, 2).run_shares,
        Some(vec![3, 1])
    );
}

#[test]
fn the_loader_is_told_of_a_context_only_if_that_changes_its_sums() {
    let told = |context, batch| {
        let plan = plan(
            &large(),
            &[512; 2],
            Job {
                context,
                batch,
                ..JOB
            },
        );
        option(&plan, Strategy::Tensor, 2).run_context
    };
    assert_eq!([told(1024, 1), told(8192, 1)], [None; 2]);
    assert_eq!([told(65536, 1), told(8192, 8)], [Some(65536); 2]);
}

#[test]
fn stages_follow_the_cables() {
    let line = Graph::from_fn(3, |i, j| usize::from(i.min(j) == 0));
    let cluster = Cluster {
        cables: Some(line),
        ..ultras(&[512; 3])
    };
    let plan = Plan::new(&read(&small(), None).unwrap(), &cluster, &JOB, None).unwrap();
    let shares = &option(&plan, Strategy::Pipeline, 3).shares;
    let stages: Vec<_> = shares
        .iter()
        .map(|share| (share.mac, share.stage))
        .collect();
    assert_eq!(stages, [(0, 1), (1, 0), (2, 2)]);
}

#[test]
fn a_pipeline_reads_prompts_faster_than_one_mac_and_no_gpu_waits() {
    let plan = plan(
        &large(),
        &[512; 2],
        Job {
            context: 16384,
            ..JOB
        },
    );
    let (single, pipeline) = (&plan.options[0], option(&plan, Strategy::Pipeline, 2));
    assert!(pipeline.decode_tok_s.mid < single.decode_tok_s.mid);
    assert!(pipeline.prefill_tok_s.mid > 1.6 * single.prefill_tok_s.mid);
    assert_eq!(
        (pipeline.timeout.risk, pipeline.timeout.wait_s),
        (Risk::Low, 0.0)
    );
}

#[test]
fn a_batch_raises_the_rate_by_less_than_its_size() {
    let rate = |batch| {
        plan(&small(), &[512], Job { batch, ..JOB }).options[0]
            .decode_tok_s
            .mid
    };
    assert!(rate(8) > 2.0 * rate(1) && rate(8) < 8.0 * rate(1));
}

#[test]
fn measurements_narrow_the_range() {
    let model = read(&small(), Some(4)).unwrap();
    let rate = |file: Value| {
        let measured = Measured::read(file.to_string().as_bytes())?;
        let plan = Plan::new(&model, &ultras(&[512; 2]), &JOB, Some(&measured))?;
        Ok::<_, Diagnostic>(option(&plan, Strategy::Tensor, 2).decode_tok_s)
    };
    let unmeasured = option(&plan(&small(), &[512; 2], JOB), Strategy::Tensor, 2).decode_tok_s;
    let decode = json!({"all_reduce_us": 9.0, "collectives_per_token": 64, "token_us": 10_000});
    let traced = rate(json!({"ranks": 2, "source": "rdma", "decode": decode})).unwrap();
    assert!((traced.mid - 100.0).abs() < 0.1, "{traced:?}");
    let bench = |bytes, us| json!({"ranks": 2, "results": [{"collective": "all-reduce", "bytes": bytes, "median_us": us}]});
    let slow = rate(bench(8192, 300.0)).unwrap();
    assert!(slow.mid < unmeasured.low);
    for range in [traced, slow, rate(bench(8192, 8.0)).unwrap()] {
        assert!(
            range.high / range.low < unmeasured.high / unmeasured.low,
            "{range:?}"
        );
    }
    assert!(
        rate(bench(1 << 30, 1e5))
            .unwrap_err()
            .cause
            .contains("near a token's")
    );
    assert!(rate(json!({"ranks": 1})).is_err());
}

#[test]
fn the_quick_answer_agrees_with_the_plan() {
    let model = read(&large(), Some(4)).unwrap();
    let clusters: [&[u64]; 6] = [&[256], &[192], &[128; 2], &[96; 2], &[64, 192], &[64; 3]];
    let answers = clusters.map(|memories| ultras(memories).can_run(&model, &JOB));
    assert_eq!(
        answers,
        clusters.map(|memories| plan(&large(), memories, JOB).recommendation.is_some())
    );
    assert!(answers.contains(&true) && answers.contains(&false));
}

#[test]
fn a_decode_loop_gives_the_whole_cost_only_if_it_ran_on_the_gpu_with_that_fence() {
    let model = read(&small(), Some(4)).unwrap();
    let cost_us = |device, has_fast: bool, job| {
        let native = json!({"path": "native", "backend": "boltmesh", "all_reduce_us": 15.0});
        let mlx = |backend, us| json!({"path": "mlx", "backend": backend, "device": device, "all_reduce_us": us});
        let mut file = json!({"ranks": 2, "bytes": 8192, "loops": [native, mlx("jaccl", 70.0), mlx("boltmesh", 60.0)]});
        if has_fast {
            file["fast_fence_loops"] =
                json!([with(mlx("boltmesh", 30.0), json!({"fence": "fast"}))]);
        }
        let measured = Measured::read(file.to_string().as_bytes()).unwrap();
        let plan = Plan::new(&model, &ultras(&[512; 2]), &job, Some(&measured));
        plan.unwrap().collective_us.mid
    };
    let published_us = |job| plan(&small(), &[512; 2], job).collective_us.mid;
    assert_eq!(cost_us("gpu", true, SLOW), 60.0);
    assert_eq!(cost_us("gpu", true, JOB), 30.0);
    assert_eq!(cost_us("gpu", false, JOB), published_us(JOB));
    assert_eq!(cost_us("cpu", true, SLOW), published_us(SLOW));
}

#[test]
fn the_fence_is_fast_by_default_only_for_a_tensor_split_over_cables() {
    let usual = plan(&large(), &[512; 4], JOB);
    for option in &usual.options {
        let is_tensor = option.strategy == Strategy::Tensor;
        let expected = if is_tensor {
            FastSync::Decode
        } else {
            FastSync::Off
        };
        assert_eq!((option.fast_sync, option.run_fast_sync), (expected, None));
    }
    assert_eq!(mixed(["m2-ultra"; 2], JOB).fast_sync, FastSync::Off);
}

#[test]
fn decode_speeds_up_only_decoding_and_on_prefill_too() {
    let [off, decode, on] = [FastSync::Off, FastSync::Decode, FastSync::On].map(|mode| {
        let job = Job {
            fast_sync: Some(mode),
            ..JOB
        };
        let plan = plan(&small(), &[512; 2], job);
        let says_gain = plan
            .notes
            .iter()
            .any(|note| note.contains("--fast-sync decode"));
        assert_eq!(says_gain, mode == FastSync::Off);
        let tensor = option(&plan, Strategy::Tensor, 2);
        (tensor.decode_tok_s.mid, tensor.prefill_tok_s.mid)
    });
    assert!(decode.0 > 1.5 * off.0 && decode.0 == on.0);
    assert!(decode.1 == off.1 && on.1 > off.1);
}

#[test]
fn the_break_even_is_where_a_given_cost_changes_the_choice() {
    let (model, cluster) = (read(&small(), None).unwrap(), ultras(&[512; 4]));
    let at = |us: u64| {
        let cost = Measured::collective(us as f64, 4);
        chosen(&Plan::new(&model, &cluster, &SLOW, Some(&cost)).unwrap())
    };
    let plan = Plan::new(&model, &cluster, &SLOW, None).unwrap();
    let points = &plan.recommendation.as_ref().unwrap().break_evens;
    assert!(points.iter().any(|point| point.or_less));
    for point in points {
        let other = &plan.options[point.option];
        let us = point.collective_us;
        assert_eq!(at(us), (other.strategy, other.nodes));
        assert_ne!(at(if point.or_less { us + 1 } else { us - 1 }), at(us));
    }
}

#[test]
fn one_mac_with_a_raised_limit_beats_a_split_that_is_no_faster() {
    let mut cluster = ultras(&[24; 2]);
    cluster
        .macs
        .iter_mut()
        .for_each(|mac| mac.wired_limit_bytes = 8 * GIB);
    let model = read(&small(), Some(8)).unwrap();
    let plan = Plan::new(&model, &cluster, &SLOW, None).unwrap();
    assert!(!plan.options[0].fits && option(&plan, Strategy::Pipeline, 2).fits);
    assert_eq!(chosen(&plan), (Strategy::Single, 1));
}

#[test]
fn the_risk_is_that_of_the_step_in_the_command() {
    let job = Job {
        context: 1 << 17,
        prefill_step_size: 1 << 17,
        ..JOB
    };
    let plan = mixed(["custom:600:2", "custom:600:40"], job);
    let timeout = option(&plan, Strategy::Tensor, 2).timeout;
    assert!(timeout.safe_prefill_step_size.unwrap() < job.prefill_step_size);
    assert!(timeout.risk == Risk::Low && timeout.wait_s < 5.0);
}
